"""Installs the stand-in as soon as torch has been imported. Other programs do not pay for it."""

import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import_torch(module)
            import standin_gpu

            standin_gpu.install()

        spec.loader.exec_module = import_and_install
        return spec


sys.meta_path.insert(0, AfterTorch)

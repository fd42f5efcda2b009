"""Each rank holds a part of every weight: torch's FSDP2.

Heads that grow, and whatever a hook adds later, stay whole on every rank. The trainer averages
their gradients itself. Every function here also takes modules and tensors that are not sharded.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from cltoolkit import distributed
from cltoolkit.models.heads import Head
from cltoolkit.parallel.blocks import blocks_of
from cltoolkit.parallel.fsdp_guards import Guards

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_fsdp_guards")
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
_HALVES = (torch.bfloat16, torch.float16)


def is_shard(value: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, so it is not asked."""
    return isinstance(value, torch.Tensor) and hasattr(value, "to_local")


def is_sharded(module: nn.Module) -> bool:
    return any(map(is_shard, module.parameters()))


def is_managed(layer: nn.Module) -> bool:
    """Whether FSDP swaps its weights. Unlike `is_sharded`, it also holds in a forward pass."""
    return "_is_fsdp_managed_module" in vars(layer)


def mesh_on(device: torch.device) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)  # type: ignore[arg-type]


def shard(
    model: nn.Module,
    device: torch.device,
    compute_dtype: torch.dtype | None,
    stay_whole: Collection[str] = (),
) -> None:
    """The model may be on the CPU. Its blocks go to `device` one at a time.

    With `compute_dtype`, weights are gathered in that type. Autocast would cast them after the
    gather, and keep those copies of all blocks at once.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    heads = [module for module in model.modules() if isinstance(module, Head)]
    whole = {parameter for head in heads for parameter in head.parameters()}
    whole |= {p for name, p in model.named_parameters() if p.ndim == 0 or name in stay_whole}
    settings = {"mesh": mesh_on(device), "reshard_after_forward": True, "ignored_params": whole}
    if compute_dtype is not None:
        # Inputs stay as they are, as under autocast.
        policy = MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False)
        settings["mp_policy"] = policy
        for layer in filter(_needs_float32, model.modules()):
            _widen_in_forward(layer)
        _autocast_in_forward(model, partial(torch.autocast, device.type, compute_dtype))
    guards = Guards()
    names = {module: name for name, module in model.named_modules()}
    for unit in (*_untied(blocks_of(model), model), model):
        _guard(unit, names[unit], guards, partial(fully_shard, unit, **settings))
    root: Any = model
    root._fsdp_guards = guards
    if guards.used.has_zeros:
        root.set_reduce_scatter_unused_params(True)
    root._get_fsdp_state()._lazy_init()  # or the first block to be called would become the root
    move_whole_parts(model, device)


def _autocast_in_forward(model: nn.Module, autocast: Callable[[], Any]) -> None:
    """Its weights are gathered in half precision also where a hook or the user calls it."""
    stack = ExitStack()

    def begin(*_: Any) -> None:
        stack.enter_context(autocast())

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(lambda *_: stack.close(), always_call=True)


def _guard(unit: nn.Module, name: str, guards: Guards, shard_unit: Callable[[], Any]) -> None:
    """Shard `unit`. One hook of ours goes before FSDP's gather, and one before its release."""

    def before_gather(*_: Any) -> None:
        guards.order.note(f"calls {name or 'the model'}")

    def before_release(_: nn.Module, __: Any, output: Any) -> Any:
        guards.used.watch(places)
        if not name:
            guards.order.note("ends the forward pass")
        return _without_views(output)

    earlier = set(filter(is_shard, unit.parameters()))
    unit.register_forward_hook(before_release)
    shard_unit()
    unit.register_forward_pre_hook(before_gather, prepend=True)
    places = [place for place in shards_in(unit) if place[2] not in earlier]
    guards.used.shards += dict.fromkeys(shard for _, _, shard in places)


def shards_in(module: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Each sharded weight, with its layer and its name there."""
    return [
        (layer, name, parameter)
        for layer in module.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if is_shard(parameter)
    ]


def guards_of(model: nn.Module) -> Guards | None:
    return vars(model).get("_fsdp_guards")


def _needs_float32(layer: nn.Module) -> bool:
    """Their kernels refuse half-precision weights beside float32 statistics or inputs."""
    has_statistics = any(buffer.is_floating_point() for buffer in layer.buffers(recurse=False))
    is_norm = has_statistics or isinstance(layer, _NORMS)
    return is_norm and any(weight is not None for weight in layer._parameters.values())


def _widen_in_forward(layer: nn.Module) -> None:
    gathered: dict[str, Any] = {}

    def widen(*_: Any) -> None:
        own = layer._parameters.items()
        gathered.update({name: p for name, p in own if p is not None and p.dtype in _HALVES})
        layer._parameters.update({name: weight.float() for name, weight in gathered.items()})

    def put_back(*_: Any) -> None:
        layer._parameters.update(gathered)
        gathered.clear()

    layer.register_forward_pre_hook(widen, prepend=True)
    layer.register_forward_hook(put_back)


def _untied(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A weight that is also used outside its block goes with the root, which is around both."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [
        block
        for block in blocks
        if all(everywhere[weight] == count for weight, count in uses(block).items())
    ]


def _without_views(output: Any) -> Any:
    """An in-place ReLU on a view would drop the hook by which FSDP sees the backward pass."""
    if not any(map(_is_view, pytree.tree_leaves(output))):
        return output
    return pytree.tree_map(lambda leaf: leaf.clone() if _is_view(leaf) else leaf, output)


def _is_view(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value._is_view()


def move_whole_parts(module: nn.Module, device: torch.device) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if not is_shard(tensor) and tensor.device != device:
            tensor.data = tensor.data.to(device)


@contextmanager
def as_plain(root: nn.Module) -> Iterator[None]:
    """In the block, the modules have their own classes, and none of FSDP's hooks and marks."""
    changes = []
    for module in root.modules():
        own = vars(module)
        marks = [name for name in own if name.startswith(_MARKS)]
        if not marks:
            continue
        changes.append((module, type(module), {k: own[k] for k in (*marks, *_HOOK_TABLES)}))
        for name in marks:
            del own[name]
        for name in _HOOK_TABLES:
            kept = {key: hook for key, hook in own[name].items() if not _is_for_sharding(hook)}
            own[name] = type(own[name])(kept)
        if type(module).__bases__[0].__name__ == "FSDPModule":
            module.__class__ = type(module).__bases__[1]
    try:
        yield
    finally:
        for module, kind, removed in changes:
            module.__class__ = kind
            vars(module).update(removed)


def _is_for_sharding(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.fsdp", __name__))


def copied(model: nn.Module, compute_dtype: torch.dtype | None) -> nn.Module:
    """A deep copy that is sharded as `model` is."""
    shards = [parameter for parameter in model.parameters() if is_shard(parameter)]
    if not shards:
        return copy.deepcopy(model)
    on_cpu = {id(p): nn.Parameter(whole(p.detach()).cpu(), p.requires_grad) for p in shards}
    with as_plain(model):
        twin = copy.deepcopy(model, on_cpu)
    stay_whole = {name for name, p in model.named_parameters() if not is_shard(p)}
    shard(twin, local(shards[0]).device, compute_dtype, stay_whole)
    return twin


def local(tensor: Any) -> torch.Tensor:
    """This rank's part."""
    return tensor.to_local() if is_shard(tensor) else tensor


def whole(tensor: Any) -> Any:
    """All ranks call this together."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def like(value: Any, pattern: Any) -> Any:
    """`value`, sharded if `pattern` is a sharded tensor of its shape. All ranks hold all of it."""
    fits = isinstance(value, torch.Tensor) and is_shard(pattern) and value.shape == pattern.shape
    if not fits or is_shard(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, pattern.device_mesh, pattern.placements, src_data_rank=None)


def load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """`load_state_dict`, also from weights that are whole into a module that is not."""
    if is_sharded(module):
        own = module.state_dict()
        weights = {name: like(value, own.get(name)) for name, value in weights.items()}
    module.load_state_dict(weights)


def whole_weights(module: nn.Module) -> dict[str, Any]:
    """Its state dict. If it is sharded, only rank 0 gets the tensors, on its CPU."""
    weights = module.state_dict()
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(parameter, name)
        if is_shard(weights.get(name)):
            gathered = whole(weights[name]) if first == name else weights[first]
            weights[name] = gathered.cpu() if distributed.rank() == 0 else None
    return weights


def total(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The sum of all their elements, with the parts on other ranks."""
    sums = [(is_shard(tensor), local(tensor).sum()) for tensor in tensors]
    parts = [value for is_part, value in sums if is_part]
    wholes = [value for is_part, value in sums if not is_part]
    if parts:
        wholes.append(distributed.total(torch.stack(parts).sum()))
    return torch.stack(wholes).sum()


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], most: float) -> None:
    if not any(map(is_shard, parameters)):
        nn.utils.clip_grad_norm_(parameters, most)
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = total(gradient.square() for gradient in gradients).sqrt()
    factor = (most / (norm + 1e-6)).clamp(max=1)  # as torch has it
    for gradient in gradients:
        local(gradient).mul_(factor)

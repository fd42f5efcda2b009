"""The stream of corpora that a config describes."""

import glob
from pathlib import Path
from typing import Any

from cltoolkit import benchmarks
from cltoolkit.base import files
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data import Dataset
from cltoolkit.data.formats import tokenising, tokens
from cltoolkit.data.locations import Storage
from cltoolkit.data.remote.objects import is_url
from cltoolkit.experiment.schema import Config

TEST_TOKENS = 2**20  # the most that is held out of a corpus, by default


def build_corpora(config: Config) -> benchmarks.Benchmark:
    section = config.benchmark
    assert section.length is not None
    storage = storage_of(config)
    corpora = token_files(config, "corpora")
    test_corpora = token_files(config, "test_corpora")
    room = storage.reserve(file for corpus in (*corpora, *test_corpora) for file in corpus)
    trains, tests = (
        [tokens.read_files(corpus, section.length, None, storage) for corpus in listed]
        for listed in (corpora, test_corpora)
    )
    del room  # all had to fit before the first download
    if not tests:
        splits = [_split(corpus, number, config) for number, corpus in enumerate(trains)]
        trains = [train for train, _ in splits]
        tests = [test for _, test in splits]
    return benchmarks.from_stream(trains, tests, keep_past=section.keep_past)


def storage_of(config: Config) -> Storage:
    loader = config.loader
    return Storage(loader.cache_dir, None, loader.stage_dir, loader.download_gigabytes)


def _split(corpus: Dataset, number: int, config: Config) -> tuple[Dataset, Dataset]:
    """Its end is held out, so no test window lies beside a training one but the first."""
    section = config.benchmark
    assert section.length is not None and section.corpora is not None
    if section.test_tokens:
        wanted = section.test_tokens // section.length
    else:
        wanted = min(TEST_TOKENS // section.length, round(section.test_fraction * len(corpus)))
    held = max(wanted, 1)
    if held >= len(corpus):
        raise InputError(
            f"{section.corpora[number]} has {len(corpus)} windows, and {held} are to be held out. "
            "Lower benchmark.length or benchmark.test_tokens."
        )
    return corpus.subset(slice(-held)), corpus.subset(slice(-held, None))


def token_files(config: Config, key: str) -> list[list[Any]]:
    """Those of each corpus in benchmark.`key`. Text is tokenised into the cache, once."""
    section = config.benchmark
    corpora = [
        _matches(pattern, key, storage_of(config)) for pattern in getattr(section, key) or ()
    ]
    if not any(tokenising.is_text(Path(paths[0].name)) for paths in corpora):
        return corpora
    name = _tokenizer_name(config)
    if name is None:
        raise InputError(f"benchmark.{key} has text. Name its tokenizer in benchmark.tokenizer.")
    tokenizer = tokenising.load_tokenizer(name)
    field = section.text_field or "text"
    cache = files.cache_folder(config.loader.cache_dir)
    return [
        [tokenising.cached(paths, tokenizer, field, cache)]
        if tokenising.is_text(Path(paths[0].name))
        else paths
        for paths in corpora
    ]


def _tokenizer_name(config: Config) -> str | None:
    library, _, name = config.model.name.partition("/")
    return config.benchmark.tokenizer or (name if library == "transformers" else None)


def save_tokenizer(config: Config, folder: Path) -> None:
    """Beside a finished model. Without one there, transformers makes an empty one in silence."""
    name = _tokenizer_name(config)
    if name is None or not folder.is_dir() or (folder / "tokenizer_config.json").exists():
        return
    try:
        tokenising.load_tokenizer(name).save_pretrained(folder)
    except (InputError, OSError) as error:  # a run on token files needs none
        say(f"{folder} has no tokenizer, so load that from where you got it. {error}")


def _matches(pattern: str, key: str, storage: Storage) -> list[Any]:
    if is_url(pattern):
        found = storage.find(pattern, tokens.SUFFIXES)
        if tokenising.is_text(Path(found[0].name)):
            raise InputError(
                f"benchmark.{key} has text at a URL. Tokenise it with `cltoolkit pack FILE "
                "--tokenizer NAME`, and give the URL of the .npy file."
            )
        return found
    path = files.expand(pattern)
    paths = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))
    if not paths or not all(match.is_file() for match in paths):
        raise InputError(
            f"benchmark.{key} has {pattern}, and {path} is no file. Give a file, or a pattern such "
            "as folder/*.npy."
        )
    return paths

"""The stream of corpora that a config describes."""

import glob
from pathlib import Path

from cltoolkit import benchmarks
from cltoolkit.base import files
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data import Dataset, from_tokens
from cltoolkit.data.dataset import join
from cltoolkit.data.formats import tokenising
from cltoolkit.experiment.schema import Config

TEST_TOKENS = 2**20  # the most that is held out of a corpus, by default


def build_corpora(config: Config) -> benchmarks.Benchmark:
    section = config.benchmark
    trains = _windows(config, "corpora")
    tests = _windows(config, "test_corpora")
    if not tests:
        splits = [_split(corpus, number, config) for number, corpus in enumerate(trains)]
        trains = [train for train, _ in splits]
        tests = [test for _, test in splits]
    return benchmarks.from_stream(trains, tests, keep_past=section.keep_past)


def _windows(config: Config, key: str) -> list[Dataset]:
    length = config.benchmark.length
    assert length is not None
    return [
        join([from_tokens(path, length) for path in paths]) for paths in token_files(config, key)
    ]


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


def token_files(config: Config, key: str) -> list[list[Path]]:
    """Those of each corpus in benchmark.`key`. Text is tokenised into the cache, once."""
    section = config.benchmark
    corpora = [_matches(pattern, key) for pattern in getattr(section, key) or ()]
    if not any(tokenising.is_text(paths[0]) for paths in corpora):
        return corpora
    name = _tokenizer_name(config)
    if name is None:
        raise InputError(f"benchmark.{key} has text. Name its tokenizer in benchmark.tokenizer.")
    tokenizer = tokenising.load_tokenizer(name)
    field = section.text_field or "text"
    cache = files.cache_folder(config.loader.cache_dir)
    return [
        [tokenising.cached(paths, tokenizer, field, cache)]
        if tokenising.is_text(paths[0])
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


def _matches(pattern: str, key: str) -> list[Path]:
    path = files.expand(pattern)
    paths = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))
    if not paths or not all(match.is_file() for match in paths):
        raise InputError(
            f"benchmark.{key} has {pattern}, and {path} is no file. Give a file, or a pattern such "
            "as folder/*.npy."
        )
    return paths

import json

import pytest

from cltoolkit import InputError
from cltoolkit.reporting import read_report
from tests.reporting.folders import speed_row, write_run


def sweep(folder, *settings):
    for number, own in enumerate(settings):
        write_run(folder / f"run{number}", own)
    return read_report(folder)


def sizes(report):
    return [(group.label, len(group.runs)) for group in report.groups]


def test_seeds_give_the_mean_and_the_sample_deviation_and_numbers_sort_as_numbers(tmp_path):
    for size, finals in {1000: [0.7, 0.8, 0.9], 200: [0.5]}.items():
        for seed, final in enumerate(finals):
            settings = {"seed": seed, "strategy.buffer_size": size}
            write_run(tmp_path / f"{size}" / f"{seed}", settings, [[final]])
    report = read_report(tmp_path)
    assert report.table.headings[:3] == ["buffer_size", "Seeds", "Final"]
    assert [row[:3] for row in report.table.rows] == [
        ["200", "1", "50.00"],
        ["1000", "3", "80.00 ± 10.00"],
    ]
    assert report.notes == ["buffer_size=200: no run has seed 1, 2, which other groups have."]


def test_names_caches_and_checkpoint_intervals_make_no_group(tmp_path):
    keys = "wandb.name", "wandb.group", "loader.cache_dir", "checkpoint.keep", "train.log_every"
    report = sweep(tmp_path, *({"seed": seed} | dict.fromkeys(keys, seed) for seed in (1, 2)))
    assert sizes(report) == [("Replay", 2)] and not report.notes


@pytest.mark.parametrize("key", ["loader.backend", "benchmark.root", "model.args.depth"])
def test_any_other_setting_makes_a_group(tmp_path, key):
    report = sweep(tmp_path, {"seed": 0, key: "a"}, {"seed": 1, key: "b"})
    assert [group.settings for group in report.groups] == [{key: "a"}, {key: "b"}]


def test_one_seed_on_two_world_sizes_is_two_groups_but_two_seeds_are_one(tmp_path):
    for name, seeds in {"scaling": (0, 0), "moved": (0, 1)}.items():
        for world, seed in enumerate(seeds, 1):
            write_run(tmp_path / name / str(world), {"seed": seed}, world_size=world)
    assert sizes(read_report(tmp_path / "scaling")) == [("world_size=1", 1), ("world_size=2", 1)]
    assert sizes(read_report(tmp_path / "moved")) == [("Replay", 2)]


def test_a_setting_that_only_some_strategies_have_is_a_column_only_if_it_varies(tmp_path):
    naive, replay = {"strategy.name": "naive"}, {"strategy.buffer": "reservoir"}
    report = sweep(tmp_path, naive, *(replay | {"strategy.buffer_size": n} for n in (5, 50)))
    assert [row[:2] for row in report.table.rows] == [
        ["Naive", "-"],
        ["Replay", "5"],
        ["Replay", "50"],
    ]


def test_a_setting_that_is_set_in_one_run_and_unset_in_another_tells_them_apart(tmp_path):
    report = sweep(tmp_path, {}, {"optimizer.momentum": 0.9})
    assert sizes(report) == [("defaults", 1), ("momentum=0.9", 1)]


def test_a_seed_that_is_counted_twice_is_flagged(tmp_path):
    (note,) = sweep(tmp_path, {"optimizer.lr": 1}, {"optimizer.lr": 1.0}).notes
    assert "seed 0 is counted more than once (run0, run1)" in note


def test_missing_unfinished_failed_and_damaged_runs_are_flagged_and_left_out(tmp_path):
    listed = []
    for size, seed in [(10, seed) for seed in range(5)] + [(20, 0)]:
        overrides = [f"strategy.buffer_size={size}", f"seed={seed}"]
        listed.append({"folder": f"{size}-{seed}", "overrides": overrides})
        if size == 10 and seed < 4:
            matrix = [[0.5]] if seed in (0, 3) else None
            write_run(tmp_path / f"10-{seed}", {"strategy.buffer_size": 10, "seed": seed}, matrix)
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "runs": listed}))
    (tmp_path / "10-2" / "failure.txt").write_text("Rank 1: KeyError()\n\nTraceback")
    (tmp_path / "10-3" / "results.json").write_text("{")

    report = read_report(tmp_path)
    assert [row[:3] for row in report.table.rows] == [
        ["10", "1 of 5", "50.00"],
        ["20", "0 of 1", "-"],
    ]
    assert report.notes[:2] == [
        "unfinished: 10-1: it is at step 100",
        "failed: 10-2: Rank 1: KeyError()",
    ]
    assert report.notes[2].startswith("unreadable: 10-3: ") and "results.json" in report.notes[2]
    assert report.notes[3:5] == [f"missing: {n}: it has not started" for n in ("10-4", "20-0")]


@pytest.mark.parametrize("text", ["[]", "{}", '{"format": 99}', '{"settings": 3}'])
def test_a_foreign_run_file_is_flagged_and_spoils_no_other_run(tmp_path, text):
    write_run(tmp_path / "ours")
    (write_run(tmp_path / "other", {"benchmark.scenario": 1}) / "results.json").write_text(text)
    assert [run.state for run in read_report(tmp_path).runs] == ["unreadable", "finished"]


def test_runs_of_different_lengths_in_one_group_are_flagged(tmp_path):
    write_run(tmp_path / "a", {"seed": 0}, [[0.5]])
    write_run(tmp_path / "b", {"seed": 1})
    assert read_report(tmp_path).notes == ["Replay: its runs have 1 to 3 experiences."]


def test_throughput_takes_a_repeated_step_from_the_last_attempt_and_is_weighted_by_time(tmp_path):
    rows = [speed_row(100, 1000, 0.1), speed_row(120, 7), speed_row(120, 400, 0.7, 0.1, attempt=2)]
    folder = write_run(tmp_path / "run", rows=rows)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14')
    (run,) = read_report(folder).runs
    assert run.speed == [(100, 1000, 0.1), (120, 400, 0.7)]
    assert run.results["images_per_second"] == pytest.approx((1 * 1000 + 2 * 400) / 3)
    assert run.results["data_wait_share"] == pytest.approx((1 * 0.1 + 2 * 0.7) / 3)


def test_links_to_runs_are_followed_once(tmp_path):
    run, chosen = write_run(tmp_path / "all" / "run"), tmp_path / "chosen"
    chosen.mkdir()
    for name, target in {"a": run, "b": run, "loop": chosen}.items():
        (chosen / name).symlink_to(target)
    assert [run.name for run in read_report(chosen).runs] == ["a"]


def test_runs_in_a_submissions_snapshot_of_the_code_are_left_out(tmp_path):
    write_run(tmp_path / "seed=0")
    write_run(tmp_path / "jobs" / "001" / "code" / "0-project" / "old")
    assert [run.name for run in read_report(tmp_path).runs] == ["seed=0"]


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no runs"):
        read_report(tmp_path)
    with pytest.raises(InputError, match="is not a folder"):
        read_report(tmp_path / "absent")

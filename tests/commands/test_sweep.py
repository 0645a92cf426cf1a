"""`peftbench sweep`. All but one test run `made_up` in place of the script."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import made_up
import psutil
import pytest
from harness import ROOT, SCRIPT, missing_keys
from hypothesis import given
from hypothesis import strategies as st

from peftbench.commands import stored, sweep
from peftbench.commands.sweep import best, folder, grid, search, settings, slurm, slurm_job, trials
from peftbench.core.command_line import parse_options

FORMATS = ROOT / "tests/formats"
HOSTILE = "a b;$(touch pwned)'\"`x`%j"


class Sweeps:
    def __init__(self, out, capfd):
        self.out, self.capfd = out, capfd

    def __call__(self, flags, *more):
        self.capfd.readouterr()
        status = sweep.main([*map(str, more), *shlex.split(flags), "--device", "cpu", "--out", str(self.out)])
        self.stdout, self.stderr = self.capfd.readouterr()
        return status

    def started(self, *keys):
        lines = [line for log in self.out.glob("started.jsonl") for line in log.read_text().splitlines()]
        return [tuple(json.loads(line)[key] for key in keys) for line in lines]


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(trials, "SCRIPT", made_up.__file__)
    monkeypatch.chdir(tmp_path)
    return Sweeps(tmp_path / HOSTILE, capfd)


def is_gone(pid):
    try:
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return True
    return False


def test_a_real_trial_gets_its_flags_and_its_own_profile_folder(run, monkeypatch):
    monkeypatch.setattr(trials, "SCRIPT", SCRIPT)
    assert run("--seq-length 8 --mbs 3 --max-steps 3 --profile profiles --output table.json") == 0
    [result] = (json.loads(path.read_text()) for path in run.out.glob("results/*"))
    assert [step["tokens"] for step in result["steps"]] == [24] * 3
    assert result["profile"]["folder"].endswith(f"profiles/{result['trial']['name']}")
    [row] = json.loads((run.out.parent / "table.json").read_text())["rows"]
    assert row["tokens_per_second_per_gpu"] == result["throughput"]["tokens_per_second_per_gpu"]


def test_a_grid_runs_in_fresh_processes_there_and_back_and_only_once(run):
    flags = "--mbs 1 2 --gradient-checkpointing off on --exclude mbs=2 gradient-checkpointing=off --cold-caches"
    assert run(f"{flags} --repeats 2 --max-trials 2") == 0
    assert "4 trial(s) have not run" in run.stderr
    assert run(f"{flags} --repeats 2") == run(flags) == 0
    once = [(1, False), (1, True), (2, True)]
    assert run.started("mbs", "gradient_checkpointing") == once + once[::-1]
    assert len(set(run.started("pid"))) == len(set(run.started("cache"))) == 6
    assert [json.loads(path.read_text())["trial"]["cold_caches"] for path in run.out.glob("results/*")] == [True] * 6


@given(st.integers(1, 9), st.integers(1, 4))
def test_a_steady_drift_falls_alike_on_every_configuration(count, pairs):
    order = folder.run_order(range(count), 2 * pairs)
    assert sorted(order) == [(item, repeat + 1) for item in range(count) for repeat in range(2 * pairs)]
    assert len({sum(place for place, (one, _) in enumerate(order) if one == item) for item in range(count)}) == 1


def test_trials_that_fail_are_rows_and_leave_no_process(run, monkeypatch):
    flags = "--seed 101 102 103 104 0 --timeout 2 --output table.json"
    assert run(flags) == 0
    rows = json.loads((run.out.parent / "table.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["oom", "crashed", "timeout", "not_run", "ok"]
    assert all(words in run.stdout for words in ("It is oom.", "SIGSEGV", "last words", "Raise --timeout"))
    assert all(map(is_gone, run.started("pid", "child")[2]))
    monkeypatch.setenv("ALL_IS_WELL", "1")
    assert run(flags) == run(f"{flags} --retry-failed") == 0
    assert run.started("seed")[5:] == [(104,), (101,), (102,), (103,)]


def test_with_no_speed_at_all_the_status_is_the_trials(run):
    assert run("--seed 101") == 3


def test_a_killed_sweep_takes_its_trial_along_and_goes_on_from_there(run, monkeypatch):
    program = (
        "import sys; from peftbench.commands import sweep; sweep.trials.SCRIPT = sys.argv[1]; sweep.main(sys.argv[2:])"
    )
    command = [sys.executable, "-c", program, made_up.__file__, "--seed", "0", "103", "1", "--device=cpu", "--out"]
    with subprocess.Popen([*command, run.out], cwd=ROOT) as process:
        while len(run.started()) < 2 and process.poll() is None:
            time.sleep(0.05)
        assert (run("--seed 5"), "Another sweep" in run.stderr) == (2, True)
        process.kill()
    pid, child = run.started("pid", "child")[1]
    psutil.Process(child).kill()
    assert is_gone(pid)
    monkeypatch.setenv("ALL_IS_WELL", "1")
    assert run("--seed 0 103 1") == 0
    assert run.started("seed") == [(0,), (103,), (103,), (1,)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mbs 1,2", "Separate values with spaces"),
        ("--mbs 1 0", "--mbs"),
        ("--compile eager warp", "not one of"),
        ("--lora-targets q_proj warp", "add: --exclude lora-targets=warp"),
        ("--mbs 1 2 --cuda-graphs off on", "add: --exclude cuda-graphs=on"),
        ("--dataset absent.jsonl", "absent.jsonl"),
        ("--exclude mbz=1", "Did you mean mbs?"),
        ("--mbs 1 --exclude mbs=1", "leave no configuration"),
        ("--mbs 1 2 3 --repeats 7", "That is 21 trials"),
        ("--best --seq-length 8 16", "searches one job"),
        ("--best --mbs 3 --global-batch 8", "no multiple"),
        ("--slurm --devices 12", "does not fill nodes"),
    ],
)
def test_bad_options_stop_the_sweep_before_any_trial(flags, words, run):
    assert (run(flags), words in run.stderr, run.out.exists()) == (2, True, False)


@pytest.mark.parametrize(("answer", "trials"), [("y\n", 2), ("\n", 0)])
def test_a_large_grid_asks_first(answer, trials, run, monkeypatch):
    ours, theirs = os.openpty()
    os.write(ours, answer.encode())
    with open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        monkeypatch.setattr(sweep, "MANY", 1)
        run("--mbs 1 2")
    os.close(ours)
    assert len(run.started()) == trials


def test_a_file_has_cases_and_exclusions_and_the_command_line_wins(run, tmp_path):
    (tmp_path / "grid.toml").write_text(
        'repeats = 5\n[flags]\nmbs = [1, 2]\nseq-length = 8\n[[case]]\nlora_targets = [["q_proj", "v_proj"]]\n'
        '[[case]]\nmethod = "full"\n[[exclude]]\nmethod = "full"\nmbs = 2\n'
    )
    assert run("--dry-run --repeats 1 --seq-length 16", "grid.toml") == 0
    jobs = [parse_options(shlex.split(line, comments=True)[2:]) for line in run.stdout.splitlines()[:-1]]
    assert [(job.mbs, job.seq_length, job.method) for job in jobs] == [
        (1, 16, "lora"),
        (2, 16, "lora"),
        (1, 16, "full"),
    ]
    assert (jobs[0].lora_targets, run.out.exists()) == (["q_proj", "v_proj"], False)


@pytest.mark.parametrize(
    ("text", "words"),
    [("mbs = [1]", "go under [flags]"), ("[flags]\nmbs = [1", "not TOML"), ("[flags]\nmbs = []", "no values"),
     ("[case]\nmbs = 1", "[[case]]"), ("[flags]\nmbs = true", "not a number"), ("", "empty"),
     ("[flags]\nrepeats = 3", "at the top")],
)  # fmt: skip
def test_a_bad_file_is_named(text, words, run, tmp_path):
    (tmp_path / "grid.toml").write_text(text)
    assert (run("", "grid.toml"), "grid.toml" in run.stderr, words in run.stderr) == (2, True, True)


def test_the_kept_results_are_those_of_the_reference_sweep():
    points = settings.parse([str(ROOT / "benchmarks/reference/sweep.toml"), "--dry-run"])[1].points()
    kept = json.loads((ROOT / "benchmarks/reference/h100/sweep.json").read_text())["configurations"]
    assert [grid.tidy(point) for point in points] == [one["given"] for one in kept]
    for one in kept:
        assert stored.read_run(ROOT / f"benchmarks/reference/h100/results/{one['name']}.1.json").rate


@given(st.text())
def test_any_value_makes_a_plain_file_name(value):
    name = folder.new_name({"dataset": value}, ["dataset"])
    assert name.isascii() and all(one.isalnum() or one in "=.+_-" for one in name) and len(name) < 120


def test_a_mistyped_folder_does_not_start_the_default_job(run, capfd):
    assert (sweep.main(["--out", "typo"]), os.listdir()) == (2, [])
    assert "typo holds no sweep" in capfd.readouterr().err


def test_a_folder_of_format_1_is_completed(run):
    shutil.copytree(FORMATS / "sweep-1", run.out)
    assert sweep.main(["--out", str(run.out)]) == 0
    assert run.started("mbs") == [(2,)]


def test_trials_on_a_gpu_are_not_taken_for_those_on_a_cpu(run):
    assert run("--mbs 1") == 0
    manifest = run.out / "sweep.json"
    manifest.write_text('"device": "cuda"'.join(manifest.read_text().rsplit('"device": "cpu"', 1)))
    for flags in ("--mbs 1", "--best"):
        assert (run(flags), "Change --out" in run.stderr) == (2, True)
    assert [sweep.main(["--out", str(run.out), f"--repeats={count}"]) for count in (1, 2)] == [0, 2]


def test_a_folder_goes_on_without_what_is_excluded_and_on_its_own_device(run):
    out = ["--out", str(run.out)]
    assert sweep.main([*out, "--mbs", "2", "3"]) == sweep.main([*out, "--exclude", "mbs=3", "--repeats=2"]) == 0
    assert run.started("mbs") == [(2,), (3,), (2,)]
    assert all(argv[argv.index("--device") + 1] == device for argv, device in run.started("argv", "device"))


def test_runs_before_and_after_an_edit_to_the_kernels_are_no_repeats(run, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "SCRIPT", SCRIPT)
    flags = "--seq-length 8 --max-steps 3 --kernels edited:apply --output table.json"
    for repeats in (1, 2):
        (tmp_path / "edited.py").write_text(f"def apply(model):\n    return {['nothing'] * repeats}\n")
        assert (run(f"{flags} --repeats {repeats}"), "kernels changed since" in run.stderr) == (0, repeats == 2)
    assert [row["runs"] for row in json.loads((tmp_path / "table.json").read_text())["rows"]] == [1, 1]


# ---- --best ----


def test_best_agrees_with_trying_everything_and_passes_over_a_recipe_that_fails_the_check(run):
    flags = "--best --memory-budget 3 --global-batch 32 --seq-length 1024 --repeats 2"
    assert run(flags) == 0
    found, count = json.loads((run.out / "best.json").read_text()), len(run.started())
    everything = [
        {"jit_backend": backend, "loss": loss, "gradient_checkpointing": checkpointing, "mbs": 2**power}
        for backend in ("eager", "inductor") for loss in ("stock", "chunked") for checkpointing in (False, True)
        for power in range(6)
    ]  # fmt: skip
    wanted = max((one for one in everything if made_up.gib_of(one) <= 3), key=made_up.speed_of)
    printed = vars(parse_options(shlex.split(run.stdout.splitlines()[-1])[2:]))
    assert {key: printed[key] for key in wanted} == wanted
    assert {mbs * each for mbs, each in run.started("mbs", "grad_acc_steps")} == {32}
    assert {("thunder", True), ("inductor", True)} <= set(run.started("jit_backend", "check"))
    assert [one["status"] for one in found["failed"]] == ["check_failed"] * run.stdout.count("Passed over") != []
    assert count < len(everything)
    assert missing_keys(json.loads((FORMATS / "best-1.json").read_text()), found) == []
    assert (run(flags), len(run.started())) == (0, count)


def test_on_a_gpu_best_tries_the_fused_kernels_as_fast_and_counts_reserved_memory(tmp_path):
    job, point = parse_options(["--device=cuda"]), search.Point(search.Recipe("fused", "eager", "stock"), False, 1)
    own = settings.parse(["--best", "--dry-run"])[0]
    hunts = [best.Hunt(own, None, fixed, job, 10 * 2**30, None) for fixed in ({}, {"cuda_graphs": None})]
    assert [hunt.given(point).get("fast") for hunt in hunts] == [True, None]
    peaks = [{"memory.peak_allocated_bytes": 1, "memory.peak_reserved_bytes": gib * 2**30} for gib in (8, 9.9)]
    runs = stored.read_all(
        made_up.write(tmp_path, *(made_up.result(changes=one, check=False) for one in peaks)), True, []
    )
    assert [hunts[0].judge(one).too_big for one in runs] == [False, True]


def test_best_starts_no_trial_that_plan_rules_out(run):
    assert run("--best --memory-budget 0.0001 --loss chunked --gradient-checkpointing on") == 3
    assert (run.started(), "Nothing fits" in run.stderr) == ([], True)


@given(st.integers(0, 70), st.sampled_from([1, 4, 64]))
def test_the_search_never_tries_more_than_what_did_not_fit(room, full_size):
    failed, recipes = [], [search.Recipe("stock", "eager", loss) for loss in ("chunked", "stock")]

    def measure(point):
        assert not any(point[:2] == other[:2] and point.mbs > other.mbs for other in failed)
        failed.extend([point] * (point.mbs > room))
        return search.Outcome(too_big=True) if point.mbs > room else search.Outcome(point.mbs)

    sizes = [2**power for power in range(7)]
    found = search.Search(recipes, [False], sizes, full_size, measure, lambda _: True, lambda _: True).finalists()
    assert [point.mbs for point in found[:1]] == [size for size in sizes if size <= room][-1:]


def test_a_rival_recipe_is_a_finalist_before_a_batch_size_that_was_beaten_twice():
    rates = {"eager": {1: 100, 2: 102.1, 4: 104.3}, "inductor": {1: 99.5, 2: 90}}
    recipes = [search.Recipe("stock", backend, "stock") for backend in rates]

    def measure(point):
        return search.Outcome(rates[point.recipe.jit_backend][point.mbs])

    found = search.Search(recipes, [False], [1, 2, 4], 1, measure, lambda _: True, lambda _: True).finalists()
    assert [(point.recipe.jit_backend, point.mbs) for point in found] == [("eager", 4), ("eager", 2), ("inductor", 1)]


@pytest.mark.parametrize(("mbs", "timed"), [(1, 24), (4, 12), (16, 8)])
def test_a_finalist_with_a_large_batch_takes_fewer_steps_and_is_still_measured_anew(mbs, timed, run):
    assert run(f"--best --seq-length 2048 --mbs {mbs} --jit-backend eager --loss chunked --memory-budget 999") == 0
    steps = [(total - warmup, check) for total, warmup, check in run.started("max_steps", "skip_iters", "check")]
    assert steps == [(8, False), (timed, True), (timed, False), (timed, False)]


# ---- Slurm ----


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Returns a function that lists the submitted jobs. The file `queue` is what squeue prints."""
    sbatch = f"""#!{sys.executable}
import json, sys
if "--partition=absent" in sys.argv:
    sys.exit("invalid partition")
if "--test-only" not in sys.argv:
    print(json.dumps([sys.argv[1:], sys.stdin.read()]), file=open("jobs", "a"), flush=True)
    print(0, next(one[11:] for one in sys.argv if one.startswith("--job-name=")), file=open("queue", "a"), flush=True)
    print(len(open("jobs").readlines()))
"""
    for name, text in {"sbatch": sbatch, "squeue": "#!/bin/sh\ncat queue", "queue": "", "jobs": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda: [json.loads(line) for line in (tmp_path / "jobs").read_text().splitlines()]


def test_slurm_gets_an_array_for_each_shape_and_nothing_twice(run, cluster, tmp_path, monkeypatch):
    flags = "--slurm --mbs 1 2 --nodes 1 2 --gpus-per-node 4 --time 1:00:00 --max-jobs 3 --account"
    assert run(f"{flags} {shlex.quote(HOSTILE)}") == 0
    (first, script), (second, _) = cluster()
    assert {"--array=0-1%3", "--nodes=1", "--cpus-per-task=16", "--time=60", f"--account={HOSTILE}"} <= set(first)
    assert {"--nodes=2", "--dependency=afterany:1"} <= set(second)
    assert any(option.startswith("--output=") and "`x`%%j/slurm/%A_%a.log" in option for option in first)
    array_file = shlex.split(script)[-1]
    for name, value in {"SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_NUM_NODES": "1"}.items():
        monkeypatch.setenv(name, value)
    assert (slurm_job.main(array_file), run.started("mbs", "devices")) == (0, [(2, 4)])
    (tmp_path / "queue").write_text(f"0 {os.path.basename(array_file)[:-5]}\n0 someone else's\n")
    assert run(f"{flags} a") == 0
    assert [job[0][:2] for job in cluster()[2:]] == [["--array=0-1%3", "--nodes=2"]]


def test_a_job_script_passes_its_path_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "echo")
    done = subprocess.run(["sh"], input=slurm.job_script(tmp_path / HOSTILE), capture_output=True, text=True)
    assert done.stdout.endswith(f" {tmp_path / HOSTILE}\n")


def test_slurms_refusal_is_passed_on(run, cluster):
    assert (run("--slurm --partition absent"), "invalid partition" in run.stderr, cluster()) == (2, True, [])


def test_gpus_are_asked_for_from_a_login_node_that_has_none(capfd):
    assert sweep.main(["--slurm", "--dry-run", "--model", "tiny", "--fast", "--devices", "2"]) == 0
    assert "--gres=gpu:2" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 1800), ("5:30", 330), ("2:00:01", 7201), ("1-12", 129600), ("1-0:1", 86460)]
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert slurm.seconds_of(text) == seconds

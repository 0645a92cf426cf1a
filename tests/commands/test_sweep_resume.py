"""Going on with a sweep's folder: its checkpoints, its settings, and the code that it names."""

import functools
import json
import os
import shutil
import signal
import sys

import forked
import pytest
from harness import HELPERS, ROOT
from reference import small_config
from sweep_runner import Sweeps

from peftbench.commands import sweep
from peftbench.commands.sweep import trials
from peftbench.core.run import main


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    return Sweeps(tmp_path, capfd, monkeypatch)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "sweep.json").read_text())
    change(manifest)
    (folder / "sweep.json").write_text(json.dumps(manifest))


def only_result(run):
    [path] = run.out.glob("results/*")
    return json.loads(path.read_text())


# ---- Checkpoints -----------------------------------------------------------------------------------------------------


def sweep_in(folder, flags):
    os.chdir(folder)
    os.environ["PYTHONPATH"] = f"{ROOT}{os.pathsep}{HELPERS}"
    trials.GRACE_SECONDS = 0.01  # No save is that quick.
    return sweep.main(flags)


@pytest.fixture
def in_this_process(monkeypatch):
    """Real trials, without the seconds that a new process takes."""

    def supervise(command, log, *_, **__):
        log.touch()
        return main(command[2:])

    monkeypatch.setattr(trials, "supervise", supervise)


def test_a_preempted_sweep_lets_its_trial_save_and_goes_on_from_there(run, tmp_path, in_this_process):
    flags = "--device cpu --seq-length 8 --max-steps 9 --save-dir saved --kernels signalling:parent_is_preempted"
    first = functools.partial(sweep_in, tmp_path, [*flags.split(), "--out", str(run.out)])
    process = forked.spawn({"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}, tmp_path, first)
    assert forked.finish([process], tmp_path)["exits"] == [-signal.SIGTERM]
    assert ([path.name for path in tmp_path.glob("saved/*/*")], list(run.out.glob("results/*"))) == (["step-4"], [])
    assert run.go_on() == 0
    result = only_result(run)
    assert ([step["step"] for step in result["steps"]], result["config"]["resume"]) == ([4, 5, 6, 7, 8], None)


@pytest.mark.parametrize("lost_steps", [[], ["step-4"]], ids=["done", "only warm-up left"])
def test_a_trial_that_was_stopped_too_late_to_time_a_step_still_gives_a_speed(
    lost_steps, run, tmp_path, in_this_process
):
    assert run("--seq-length 8 --max-steps 4 --save-dir saved --save-every 3") == 0
    [saved] = tmp_path.glob("saved/*")
    next(run.out.glob("results/*")).unlink()
    for name in lost_steps:
        shutil.rmtree(saved / name)
    assert run.go_on() == 0
    assert (len(only_result(run)["steps"]), sorted(os.listdir(saved))) == (4, ["step-3", "step-4"])


def test_a_new_sweep_does_not_take_over_anothers_checkpoints(run, in_this_process):
    flags = "--seq-length 8 --max-steps 3 --save-dir saved"
    assert run(flags) == 0
    shutil.rmtree(run.out)
    assert (run(flags), "already holds step-3" in only_result(run)["error"]) == (1, True)


def test_the_table_replaces_neither_the_data_nor_the_grid(run, rows_file):
    shutil.copy(rows_file, "rows.json")
    assert (run("--dataset rows.json --output rows.json"), "an input" in run.stderr) == (2, True)
    assert (run.out.parent / "rows.json").read_bytes() == rows_file.read_bytes()
    (run.out.parent / "grid.toml").write_text("[flags]\nmbs = 1")
    with pytest.raises(SystemExit):
        run("--output ./grid.toml", "grid.toml")
    assert "--output would replace the sweep file" in run.capfd.readouterr().err


# ---- Settings --------------------------------------------------------------------------------------------------------


def test_a_folder_keeps_its_settings_until_a_flag_or_a_grid_replaces_them(run, monkeypatch):
    seen = []
    monkeypatch.setattr(
        trials, "run_all", lambda _, todo, used: seen.append((len(todo), used.timeout, used.cold_caches))
    )
    run("--mbs 1 2 --timeout 70 --cold-caches --max-trials 1")
    run.go_on()
    assert "The folder keeps --timeout=70.0 --cold-caches" in run.stderr
    for flags in ("--timeout 80", "--no-cold-caches", ""):
        run.go_on(flags)
    run("--mbs 1 2")
    assert seen == [(1, 70, True), (2, 70, True), (2, 80, True), (2, 80, False), (2, 80, False), (2, 1800, False)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.update(settings=[]), "is damaged"),
        (lambda manifest: manifest.update(settings={"timeout": "soon"}), "is damaged"),
        (lambda manifest: manifest.update(settings={"trust-folder": True}), "no setting"),
        (lambda manifest: manifest.update(settings={"output": "elsewhere"}), "no setting"),
        (lambda manifest: manifest["configurations"][0].update(repeats=10**12), "over the 100,000 trials"),
        (lambda manifest: manifest["configurations"][0].update(repeats=2, given={"kern": "a:b"}), "'kern'"),
    ],
)
def test_a_manifest_that_no_sweep_wrote_is_refused(change, words, run):
    assert run("--mbs 1") == 0
    edit_manifest(run.out, change)
    assert (run.go_on(), words in run.stderr, len(run.started())) == (2, True, 1)


# ---- Code ------------------------------------------------------------------------------------------------------------


def hand_over(run):
    """The folder as another user gets it, with a trial still to run."""
    run.out = shutil.copytree(run.out, run.out.with_name("theirs"))
    (run.out / "started.jsonl").unlink()


@pytest.fixture
def with_kernels(run):
    assert run("--kernels sample_kernels:right --mbs 1 2 3 --max-trials 1") == 0
    return run


def test_ones_own_sweep_goes_on_with_its_code_unasked(with_kernels):
    assert (with_kernels.go_on(), len(with_kernels.started())) == (0, 3)


@pytest.mark.parametrize("flags", ["", "--dry-run", "--yes"])
def test_someone_elses_kernels_are_named_and_not_run(flags, with_kernels):
    run = with_kernels
    hand_over(run)
    assert (run.go_on(flags), run.started()) == (2, [])
    assert "--kernels sample_kernels:right" in run.stderr and "--trust-folder" in run.stderr


@pytest.mark.parametrize("flags", ["--trust-folder", "--kernels sample_kernels:right --mbs 2 --device cpu"])
def test_code_that_was_asked_for_once_needs_no_more_asking(flags, with_kernels):
    run = with_kernels
    hand_over(run)
    assert run.go_on(f"{flags} --max-trials 1") == run.go_on() == 0
    assert run.started("mbs") == [(2,), (3,)]


@pytest.mark.parametrize(("answer", "status", "started"), [("y\n", 0, 2), ("\n", 2, 0)])
def test_a_terminal_is_asked_once(answer, status, started, with_kernels, monkeypatch):
    run = with_kernels
    hand_over(run)
    ours, theirs = os.openpty()
    os.write(ours, f"{answer}n\n".encode())
    with open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        assert (run.go_on(), len(run.started()), run.stderr.count("Run it?")) == (status, started, 1)
    os.close(ours)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"kernels": "sample_kernels:wrong_forward"}, "--kernels sample_kernels:wrong_forward"),
        ({"kernels": ["sample_kernels:wrong_forward"]}, "--kernels sample_kernels:wrong_forward"),
        ({"attn_implementation": "./their/kernel"}, "--attn-implementation ./their/kernel"),
        ({"trust_remote_code": True, "tokenizer": "./theirs"}, "the code of ./theirs"),
    ],
)
def test_code_that_was_added_to_ones_own_folder_is_not_run(given, words, with_kernels):
    run = with_kernels
    edit_manifest(run.out, lambda manifest: manifest["configurations"][1]["given"].update(given))
    assert (run.go_on(), words in run.stderr, len(run.started())) == (2, True, 1)


def test_a_dry_run_does_not_import_someone_elses_model(run, tmp_path, monkeypatch):
    small_config("llama", auto_map={"AutoConfig": "theirs.Config"}).save_pretrained("model")
    (tmp_path / "model/theirs.py").write_text("open('ran', 'w').close()\nraise ValueError('Enough.')")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert run("--mbs 1 2 --max-trials 1") == 0
    theirs = {"model": "./model", "trust_remote_code": True}
    edit_manifest(run.out, lambda manifest: manifest["configurations"][1]["given"].update(theirs))
    assert (run.go_on("--dry-run"), "the code of ./model" in run.stderr, os.path.exists("ran")) == (2, True, False)
    run.go_on("--dry-run --trust-folder")
    assert os.path.exists("ran")


def test_a_home_that_takes_no_record_gets_a_warning_and_the_sweep_runs(run, tmp_path):
    (tmp_path / "state").touch()
    assert (run("--kernels sample_kernels:right"), "Cannot record" in run.stderr) == (0, True)

"""The comparison's own warnings: where a ratio or an interval says less than it seems to."""

from peftbench.core.derived import rows_per_step
from peftbench.core.flags import Json, flag_name
from peftbench.core.options import Options

from .cost_caveats import cost_warnings, unlike_epochs
from .labels import flags_text
from .rows import RECIPE, Row, key_of, work_flags
from .settings import Settings


def rows_asked_for(row: Row) -> str:
    """Runs that agree in this, and in their data flags, read the same rows of a data set."""
    order = row.options["seed"] if row.first.trainer else "as in the file"
    return key_of(rows_per_step(Options(**row.options)), row.values(["max_steps", "packing", "resume"]), order)


def has_other_data(row: Row, other: Row) -> bool:
    """Under the same name. A fingerprint covers only the rows that were read, so unlike numbers of them do not tell."""
    fingerprints = {row.first.data_fingerprint, other.first.data_fingerprint}
    return len(fingerprints - {""}) == 2 and rows_asked_for(row) == rows_asked_for(other)


def unlike_work(row: Row, other: Row) -> list[str]:
    """What makes a token of one row other work than a token of the other."""
    names = work_flags([row, other])
    if not (row.options["dataset"] or row.first.trainer or other.first.trainer):
        names = (*names, "packing", "var_seq_length")  # They shorten random documents.
    flags = [flag_name(name) for name in names if row.values([name]) != other.values([name])]
    if not flags and row.first.parameters != other.first.parameters:
        return ["the number of parameters"]
    if not flags and has_other_data(row, other):
        return ["the data"]
    return flags


def changes_text(mine: Json, theirs: Json) -> str:
    names = [name for name in mine if name in theirs and mine[name] != theirs[name]]
    return "; ".join(f"{name.replace('_', ' ')} {mine[name]} against {theirs[name]}" for name in names)


def unlike(row: Row, other: Row) -> dict[str, str]:
    """How two rows differ, beyond the recipes that are being compared. The messages are by their codes."""
    machine = dict(row.first.machine)
    if row.options["devices"] != other.options["devices"]:  # Ranks share out the cores.
        machine.pop("cpu_threads", None)
    messages = {}
    if hardware := changes_text(machine, other.first.machine):
        messages["unlike_hardware"] = f"The hardware is not the baseline's: {hardware}."
    if software := changes_text(row.first.software, other.first.software):
        messages["unlike_versions"] = f"The software is not the baseline's: {software}."
    if work := unlike_work(row, other):
        messages["unlike_work"] = f"A token is other work than the baseline's: {', '.join(work)} differs."
    if bool(row.first.trainer) != bool(other.first.trainer):
        messages["unnamed_data"] = "A trainer's result does not name its data. See that both sides had the same rows."
    elif settings := changes_text(row.first.trainer_settings, other.first.trainer_settings):
        messages["unlike_trainer"] = f"The trainer's settings are not the baseline's: {settings}."
    return messages


def row_warnings(row: Row, settings: Settings) -> dict[str, str]:
    messages = unlike(row, row.baseline) if row.baseline else {}
    if row.options["simulate_world_size"]:
        messages["simulated"] = "This is a simulated rank. Its speed, ratio and cost leave out communication."
        if any(run.epoch or run.energy for run in row.good):
            messages["simulated"] += " Hours are the whole job's, and a lower bound. Energy is the one rank's."
    messages |= cost_warnings(row, settings.price)
    if row.options["fast"]:
        names = (*RECIPE, *row.first.fast_extras)
        chosen = flags_text(row.options, [name for name in names if row.options[name] != getattr(Options, name)])
        messages["fast_recipe"] = f"--fast chose {chosen or '--jit-backend eager'}."
        if any(row.options[name] for name in row.first.fast_extras):
            messages["fast_recipe"] += " It spent spare memory, so the peak is not the least that the job needs."
    if len({run.path.parent for run in row.good}) > 1:
        messages["pooled_folders"] = "Runs from several folders count as repeats. To compare those, name each."
    if len(row.good) == 1:
        messages["one_run"] = "One run, so the speed's interval leaves out how runs differ. Add repeats."
        if row.baseline and len(row.baseline.good) == 1:
            messages["assumed_noise"] = (
                f"The ratio assumes that runs differ by {settings.run_noise * 100:g}% (--run-noise). "
                "On a shared machine or a CPU they differ by more."
            )
    return messages


def warnings_about(rows: list[Row], settings: Settings) -> list[Json]:
    """Each once, with the numbers of the rows that it goes for."""
    warnings: dict[tuple[str, str], Json] = {}
    epochs = unlike_epochs(rows)
    for row in rows:
        if not row.good:
            continue
        messages = {"unlike_epoch": epochs[row]} if row in epochs else {}
        messages |= row_warnings(row, settings)
        for code, message in messages.items():
            warning = warnings.setdefault((code, message), {"code": code, "message": message, "rows": []})
            warning["rows"].append(row.number)
    return list(warnings.values())

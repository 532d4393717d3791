"""The progress display: its stages, its time estimate, its width, and `quiet`."""

import io
import logging
import re
from functools import cache
from itertools import groupby

import pymc as pm
import pytest
from rich.console import Console

import pymc_vb as vb
from pymc_vb.density.compiled_functions import CompiledFunctions
from pymc_vb.steps import chain_progress
from pymc_vb.steps.chain_progress import ChainProgressDisplay
from tests.steps.running import sample

STATS = {"n_evals": 9, "n_scouts": 1024, "n_modes": 128, "n_temperatures": 12, "round_trips": 3456}


@cache
def get_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 1, 2) ** 2, 0.5, observed=9.0)
    return model


def render_text(display):
    console = Console(file=io.StringIO(), width=80)
    console.print(display.render_table())
    return console.file.getvalue()


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=pytest.mark.full)])
def test_display_names_each_stage_and_counts_starts(cores, monkeypatch, capsys):
    frames, record_draw = [], ChainProgressDisplay.record_draw

    def record_frame(display, **arguments):
        frames.append(render_text(display))
        record_draw(display, **arguments)

    monkeypatch.setattr(ChainProgressDisplay, "record_draw", record_frame)
    step = vb.TAHMC(scouts=256, model=get_model())
    options = {"progressbar": True, "quiet": False, "discard_tuned_samples": False}
    run = sample(step, get_model(), 5, tune=60, chains=cores, cores=cores, **options)
    stages = [stage for stage, _ in groupby(frame.splitlines()[2].split()[0] for frame in frames)]
    assert stages[0] == "compiling" and stages.index("tuning") < stages.index("drawing")
    assert any("searching" in frame for frame in frames)
    counts = re.findall(r"(\d+) of at least 256 starts, (\d) mode", "".join(frames))
    starts = [int(count) for count, _ in counts]
    assert starts == sorted(starts) and len(set(starts)) > 3 and counts[-1][1] == "2"

    calls = int(run.sample_stats["n_evals"].sum() + run.warmup_sample_stats["n_evals"].sum())
    output = capsys.readouterr().out
    assert output.count("done") == cores and f"2 modes, {calls:,} calls" in output


def test_remaining_time_requires_minimum_draw_count(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(chain_progress.time, "monotonic", lambda: clock[0])
    display, remaining = ChainProgressDisplay(0, 2, 10_000, 10), {}
    for draw in range(1010):
        clock[0] += 30 if draw < 10 else 0.01
        display.record_draw(0, draw, [STATS])
        if draw in (9, 20, 1009):
            text = render_text(display)
            remaining[draw] = re.findall(r"\d:\d\d:\d\d", text)[1:]
    assert remaining == {9: [], 20: [], 1009: ["0:01:30"]}
    assert "…" not in text and len(text.splitlines()) == 5 and "waiting" in text
    assert "1,024 starts, 128 modes, 12 temperatures, 3,456 round trips, 9,090 calls" in text


@pytest.mark.parametrize("is_quiet", [False, True])
def test_compilation_is_logged_before_it_starts_unless_quiet(is_quiet, monkeypatch, caplog, capfd):
    messages, compile_functions = [], CompiledFunctions.__init__

    def record_messages(*args, **kwargs):
        messages.append(caplog.text)
        compile_functions(*args, **kwargs)

    monkeypatch.setattr(CompiledFunctions, "__init__", record_messages)
    caplog.set_level(logging.INFO, "pymc")
    step = vb.TAHMC(scouts=0, model=get_model())
    sample(step, get_model(), 5, tune=5, progressbar=True, quiet=is_quiet)
    assert ("Compiling the model for TAHMC" in messages[0]) != is_quiet
    assert (capfd.readouterr() == ("", "") and not caplog.records) == is_quiet


@pytest.mark.full
def test_display_works_in_compound_step(capsys):
    with pm.Model() as model:
        x, k = pm.Normal("x"), pm.Bernoulli("k", 0.5)
        steps = [pm.BinaryGibbsMetropolis([k]), vb.TAHMC([x], scouts=16)]
    sample(steps, model, 5, tune=20, progressbar=True, quiet=False)
    assert re.search(r"done .* 5/5 .*1 mode", capsys.readouterr().out, re.DOTALL)

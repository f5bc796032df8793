"""Steps, savings and advice, on made-up jobs whose every time is known."""

import re

import pytest
from scenes import COMM, COMPUTE, GEMM, NCCL, WRITERS, Rank, as_kineto, causes_in, report

from smartmoe.cli import main
from smartmoe.trace.labels import spell_module

MS = 1000
each_format = pytest.mark.parametrize("write", WRITERS)


class CpuRank(Rank):
    """Plays a script of passes such as `F0 R0 B0`. `O` is the optimizer, and `z` clears the gradients.

    A pass waits `wire` ms for its dispatch, and then computes for `work` ms.
    """

    def __init__(self, script, rank=0, wire=10, work=30, slots=8, name="blocks.{}.moe", first="dispatch"):
        super().__init__(rank)
        self.now, cleared = 0, False
        for word in script.split():
            start, middle, end = self.now, self.now + wire * MS, self.now + (wire + work) * MS
            if word in "Oz":
                self.ranges += [("optimizer step", start, start)] * (word == "O")
                cleared = True
                continue
            start += 2
            if word[0] != "B":
                self.ranges.append((spell_module(name.format(word[1:])), start - 2, end))
            self.ranges += [("recompute", start - 1, end)] * (word[0] == "R")
            self.ranges += [("no gradients yet", start, start + 1)] * (word[0] == "F" and cleared)
            self.ranges += [
                (f"{'backward' if word[0] == 'B' else 'forward'} layer={word[1:]} rank={rank}", start, end),
                (f"wait for {first} chunk=0", start + 1, middle),
                (f"in flight {first} chunk=0", start + 1, middle),
                (f"experts chunk=0 slots={slots}", middle, end - 1),
            ]
            self.now, cleared = end + 1, cleared and word[0] != "B"

    def with_cores(self, queued, idle):
        self.ranges.append(("cpu running=5 queued=5 idle=5", 0, 0))
        facts = (5 + int(share * self.now * 1000) for share in (1 - queued, queued, idle))
        self.ranges.append(("cpu running={} queued={} idle={}".format(*facts), self.now, self.now))
        return self


TRAIN, CHECKPOINTED = "F0 F1 B1 B0 ", "F0 F1 R1 B1 R0 B0 "


def advice_in(summary):
    return [row["cause"] for row in summary["advice"]]


@each_format
@pytest.mark.parametrize(
    "script, steps, micro_batches, passes",
    [
        ((TRAIN + "O ") * 3, 3, 1, 4),
        ((TRAIN * 4 + "O ") * 2, 2, 4, 16),
        ((CHECKPOINTED * 2 + "O O ") * 3, 3, 2, 12),
        ("O " + (TRAIN * 2 + "O ") * 2 + TRAIN, 2, 2, 8),
        ("F0 F1 F1 B1 F0 B0 " * 2, 2, 1, 6),
        ("F0 F0 B0 B0 O " * 2, 2, 1, 4),
        (("z " + TRAIN * 3) * 2, 2, 3, 12),
        (TRAIN * 3, 3, 1, 4),
        ("z " + "F0 F1 F2 " * 4, 4, 1, 3),
        ("F0 F1 B1 O B0 O " * 2, 2, 1, 4),
    ],
    ids=[
        "ordinary",
        "accumulation",
        "checkpointing and two optimizers",
        "recorded from and to the middle of a step",
        "recomputation that is not marked",
        "a shared layer",
        "accumulation without an optimizer",
        "gradients never cleared",
        "inference",
        "the optimizer inside backward",
    ],
)
def test_steps_are_found_in_an_unmarked_loop(tmp_path, write, script, steps, micro_batches, passes):
    (step,) = report(write(tmp_path, CpuRank(script), CpuRank(script, 1)))["steps"]
    assert (step["steps"], step["micro_batches"], step["interleaved"]) == (steps, micro_batches, False)
    times = [step[key] for key in ("step_ms", "compute_ms", "exposed_ms", "hiding_saves_ms")]
    assert times == pytest.approx([40 * passes, 30 * passes, 10 * passes, 10 * passes], rel=1e-3)


@each_format
def test_a_step_on_a_gpu_is_timed_by_its_kernels_and_not_by_the_host(tmp_path, write):
    rank = Rank()
    for step in range(3):
        host, gpu = 100 * step, 5000 + 2000 * step
        rank.ranges += [("forward layer=0", host, host + 20), ("optimizer step", host + 50, host + 60)]
        rank.kernel(NCCL, gpu, gpu + 500, COMM, host + 1, "start dispatch chunk=0")
        rank.kernel(GEMM, gpu + 500, gpu + 1700, COMPUTE, host + 5)
        rank.kernel("adam", gpu + 1700, gpu + 2000, COMPUTE, host + 55)
    (step,) = report(write(tmp_path, rank))["steps"]
    assert (step["steps"], step["step_ms"], step["compute_ms"], step["hiding_saves_ms"]) == (3, 2, 1.5, 0.5)


@each_format
def test_layers_have_names_and_loads_and_recomputation_is_apart(tmp_path, write):
    summary = report(write(tmp_path, CpuRank(CHECKPOINTED, slots=2), CpuRank(CHECKPOINTED, 1, slots=6)))
    assert [(row["module"], row["pass"], row["calls"], row["load"]) for row in summary["layers"]] == [
        (f"blocks.{layer}.moe", kind, 1, 1.5) for layer in (0, 1) for kind in ("forward", "recompute", "backward")
    ]
    assert [row["load"] for row in summary["devices"]] == [0.5, 1.5]


@pytest.mark.parametrize(
    "how, cores, saves, advice",
    [
        ({}, None, 120, ["plain loop"]),
        ({}, (0.02, 0.3), 120, ["plain loop"]),
        ({"wire": 1, "work": 99}, (0.02, 0.9), 12, []),
        ({"wire": 100, "work": 2}, (0.02, 0.9), 24, ["slow link"]),
        ({"wire": 60}, (0.02, 0.9), 360, ["slow link", "plain loop"]),
        ({"wire": 100, "work": 2}, (0.5, 0), 0, ["short of CPU"]),
        ({"wire": 100, "work": 2}, (0.5, 0.05), 24, ["short of CPU"]),
        ({"wire": 100, "work": 2}, (0.5, 0.9), 24, ["slow link", "short of CPU"]),
        ({}, (0.1, 0.01), 6.4, ["short of CPU"]),
        ({"first": "combine"}, None, 0, []),
    ],
)
def test_what_to_do_next(tmp_path, how, cores, saves, advice):
    ranks = [CpuRank((TRAIN * 4 + "O ") * 2, rank, **how) for rank in range(2)]
    summary = report(as_kineto(tmp_path, *(rank.with_cores(*cores) if cores else rank for rank in ranks)))
    assert summary["steps"][0]["interleave_saves_ms"] == pytest.approx(saves, rel=0.01)
    assert advice_in(summary) == advice and ("slow link" in causes_in(summary)) == ("slow link" in advice)


@pytest.mark.parametrize(
    "wire, marks, advice",
    [(5, [], ["one chunk"]), (10, [], ["plain loop"]), (10, ["overlap off"], ["one chunk", "plain loop"])],
)
def test_a_lone_batch_is_cut_in_two_only_for_a_large_gain(tmp_path, wire, marks, advice):
    rank = CpuRank(TRAIN + "O", wire=wire)
    ends = [end for name, _, end in rank.ranges if "layer=" in name]
    rank.ranges += [(name, end - 2, end - 1) for name in ("start combine chunk=0", *marks) for end in ends]
    summary = report(as_kineto(tmp_path, rank))
    assert advice_in(summary) == advice and ("overlap=False" in summary["advice"][0]["advice"]) == bool(marks)


def test_waiting_for_a_busy_rank_is_no_reason_to_interleave(tmp_path):
    script = TRAIN * 4 + "O"
    summary = report(as_kineto(tmp_path, CpuRank(script, wire=21, work=20), CpuRank(script, 1, 1, 40, slots=16)))
    assert summary["steps"][0]["hiding_saves_ms"] == pytest.approx(16, rel=0.01) and advice_in(summary) == ["imbalance"]


@pytest.mark.parametrize("behind_tokens", [False, True])
def test_counts_that_queue_behind_tokens_do_not_show_a_late_rank(tmp_path, behind_tokens):
    rank = Rank()
    rank.layer(0)
    rank.kernel(NCCL, 5000, 6000, COMM, launch=0, inside="start counts")
    if behind_tokens:
        rank.kernel(NCCL, 5000, 6000, COMM + 1, launch=20, inside="start dispatch chunk=1")
    assert ("count exchange" in causes_in(report(as_kineto(tmp_path, rank)))) != behind_tokens


def interleaved():
    """While the first micro-batch is paused, the second runs 30 ms of attention, and then waits 20 ms itself."""
    rank = Rank()
    first = [("micro batch index=0", 0, 90), ("forward layer=0", 10, 80), ("wait for dispatch", 10, 70)]
    first += [("in flight dispatch", 10, 70), ("paused", 11, 61), ("experts", 70, 80)]
    second = [("micro batch index=1", 11, 100), ("forward layer=1", 41, 100), ("wait for dispatch", 41, 91)]
    second += [("in flight dispatch", 41, 60), ("paused", 61, 90), ("experts", 91, 100)]
    for thread, ranges in enumerate([first, second], 1):
        rank.ranges += [(name, start * MS, end * MS, thread) for name, start, end in ranges]
    return rank


@each_format
def test_another_micro_batchs_work_hides_and_a_pause_is_not_exposed(tmp_path, write):
    summary = report(write(tmp_path, interleaved()))
    (step,), layers = summary["steps"], summary["layers"]
    assert (step["micro_batches"], step["interleaved"], step["step_ms"], step["compute_ms"]) == (2, True, 100, 69)
    assert step["exposed_ms"] == 31 and [row["exposed_ms"] for row in layers] == [1 + 9, 20 + 1]
    assert step["interleave_saves_ms"] == 0 and not any("interleave" in row["advice"] for row in summary["advice"])
    assert "ramp" in advice_in(summary)


def test_a_large_model_has_a_short_report(tmp_path, capsys):
    script = " ".join([*(f"F{layer}" for layer in range(40)), *(f"B{layer}" for layer in reversed(range(40))), "O"])
    assert main(["report", str(as_kineto(tmp_path, *(CpuRank(script, rank) for rank in range(16))))]) == 0
    out = capsys.readouterr().out
    assert len(out.splitlines()) < 45 and "smartmoe.interleave(" in out and re.search(r"all +- +backward +40 ", out)
    assert "A step takes 3,200 ms" in out and "would save 800 ms (25%)" in out


def test_the_picture_labels_a_whole_step_and_names_stay_text(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    name = '$\\x$ [/b]"\x1b{}'
    folder = as_kineto(tmp_path, CpuRank(("F0 R0 B0 " * 2 + "O ") * 2, name=name))
    assert main(["report", str(folder), "--plot", str(tmp_path / "a.svg")]) == 0
    shown = r'$\x$ [/b]"\x1b0'
    assert shown in capsys.readouterr().out and report(folder)["layers"][0]["module"] == name.format(0)
    texts = re.findall(r"<!-- (.*) -->", (tmp_path / "a.svg").read_text())
    for kind in "forward", "recompute", "backward":
        assert texts.count(f"{shown} {kind}") == 2
    assert {"micro-batch 0", "micro-batch 1"} <= set(texts) and any("rank 0: 240.0 ms" in text for text in texts)


@pytest.mark.parametrize("gap, short", [(0, False), (5000, True)])
def test_a_gpus_host_is_short_of_cpu_only_if_the_gpu_waits_for_it(tmp_path, gap, short):
    rank, at = Rank(), 0
    for _ in range(3):
        at = rank.layer(at, work=10 * MS) - 100 + gap
    rank.ranges += [("cpu running=0 queued=0 idle=0", 0, 0), ("cpu running=9 queued=9 idle=0", at, at)]
    assert ("short of CPU" in causes_in(report(as_kineto(tmp_path, rank)))) == short

"""As much of the GPU check as can run without a GPU, so that it is not broken when it first meets one."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from fake.rig import on_fake_gpus
from ranks import PATIENCE, on_ranks
from watched_cases import fix_costs

from smartmoe.experts.kernels import choice

PROFILING = Path(__file__).parents[2] / "profiling"
CHECK = runpy.run_path(str(PROFILING / "gpu_check.py"))


def load_probes():
    return runpy.run_path(str(PROFILING / "gpu_probes.py"))


def probe_under_the_fake(gpu, names):
    def capture(step):
        def replay():
            with torch.no_grad(), gpu.capturing():
                return step()

        return replay

    torch.cuda.set_sync_debug_mode = torch.cuda._sleep = lambda argument: None
    torch.cuda.Stream = gpu.new_stream
    probes = load_probes()["Probes"](torch.device("cpu"), None)
    probes.on_gpu, probes.capture = True, capture
    fix_costs()
    for name in names:
        assert not getattr(probes, name)().startswith("skipped")


def test_the_probes_that_need_a_gpu_pass_under_the_fake():
    on_fake_gpus(2, probe_under_the_fake, ["exchange", "host_syncs", "exchange_in_graph", "layer_in_graph"])


def probe_on_gloo(names):
    probes = load_probes()["Probes"](torch.device("cpu"), None)
    return [getattr(probes, name)() for name in names]


def test_the_other_probes_pass_on_gloo():
    full_size, interleaved, *wrappers = on_ranks(2, probe_on_gloo, ["full_size", "interleaved", "ddp", "fsdp"])[0]
    assert "equal the plain loop" in interleaved
    assert "within" in full_size and all("weights of one process" in found for found in wrappers)


def test_a_kernel_that_fell_back_is_a_problem():
    with mock.patch.object(choice, "PROBLEMS", ["`permute` differs"]), pytest.raises(AssertionError, match="permute"):
        load_probes()["Probes"].no_fallback(None)


def test_the_stages_name_only_probes_and_programs_that_exist():
    session, probes = mock.Mock(gpus=8, cpu=False), load_probes()["Probes"]
    for stage in CHECK["STAGES"].values():
        stage(session)
    calls = session.probe.call_args_list + session.probe_connected.call_args_list
    assert calls and all(hasattr(probes, name) for call in calls for name in call.args[1])
    programs = [word for call in session.show.call_args_list for word in call.args[1] if word.endswith(".py")]
    assert programs and all((PROFILING.parent / program).exists() for program in programs)


def test_without_nvtx_a_failed_probe_is_reported_and_the_next_one_runs(tmp_path):
    (tmp_path / "nvtx.py").write_text("raise ImportError('not installed')")
    session = CHECK["Session"](tmp_path, 100 * PATIENCE, cpu=True)
    session.environment["PYTHONPATH"] = f"{tmp_path}:{session.environment['PYTHONPATH']}"
    session.probe(1, ["no_such_probe", "exchange"], 100 * PATIENCE)
    assert len(session.problems) == 1 and "no_such_probe failed" in session.problems[0]
    assert "ok, c10d" in (tmp_path / "results.txt").read_text()


def test_a_result_is_written_while_its_stage_still_runs(tmp_path):
    """The program ends only once it finds its own first line among the results."""
    results = tmp_path / "results.txt"
    results.touch()
    program = f"import time\nprint('found')\nwhile 'found' not in open({str(results)!r}).read(): time.sleep(0.02)"
    session = CHECK["Session"](tmp_path, 100, cpu=True)
    assert session.show("a program", [sys.executable, "-c", program], 20)
    assert not session.show("a hang", [sys.executable, "-c", "import time; time.sleep(60)"], 0.2)
    assert "a hang ran out of time" in results.read_text()

"""Check on real GPUs what the tests can only simulate. One GPU is enough, and it takes at most 8 minutes.

    python profiling/gpu_check.py [--out FOLDER] [STAGE ...]

It needs torch, numpy, rich and a C++ compiler, but no installation, toolkit or network. The stages run in the order of
their value, and each result is added to results.txt at once, so a run that is cut short still tells what it found.
Ranks that share a GPU take turns on it, so only the stages with a GPU for each rank say anything about speed.
"""

import argparse
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
REHEARSAL_SHAPE = "256,64,32,8,2"


class Session:
    """Runs commands within one budget, keeps their output, and remembers what did not pass."""

    def __init__(self, out: Path, seconds: float, cpu: bool) -> None:
        self.out, self.deadline, self.cpu = out, time.monotonic() + seconds, cpu
        self.gpus = 0 if cpu else torch.cuda.device_count()
        self.stage, self.problems = "", list[str]()
        self.connected: dict[int, bool] = {}  # by the number of ranks, once they have tried
        self.extension_is_built: bool | None = None
        paths = [ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        self.environment |= {"COLUMNS": "120"} | ({"CUDA_VISIBLE_DEVICES": ""} if cpu else {})

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.out / "results.txt").open("a") as results:
            print(text, file=results)

    def complain(self, problem: str) -> None:
        self.problems.append(f"{self.stage}: {problem}")
        self.say(f"  PROBLEM {problem}")

    def run(
        self,
        command: Sequence[object],
        seconds: float,
        ranks: Sequence[dict[str, str]] = ({},),
        findings: Path | None = None,
    ) -> tuple[str | None, list[str]]:
        """Start one process for each of `ranks`, which are additions to the environment.

        The lines that they write to `findings`, or else all their output, go to the results as they come.
        Returns what went wrong, if anything did, and those lines.
        """
        deadline, log = min(self.deadline, time.monotonic() + seconds), self.out / f"{self.stage}.log"
        if deadline <= time.monotonic():
            return "no time was left", []
        lines: list[str] = []
        with ExitStack() as stack:
            output, processes = stack.enter_context(log.open("a")), []
            news = stack.enter_context((findings or log).open(errors="replace"))
            news.seek(0, os.SEEK_END)
            for variables in ranks:
                options = {"env": self.environment | variables, "stdout": output, "stderr": output, "cwd": ROOT}
                processes.append(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))
                stack.callback(stop, processes[-1])
            while True:
                codes = [each.poll() for each in processes]
                for line in news.read().splitlines():
                    lines.append(line)
                    self.say(f"  {line}")
                if None not in codes or any(codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        if set(codes) == {0}:
            return None, lines
        if findings:
            self.say("\n".join(f"    | {line}" for line in log.read_text(errors="replace").splitlines()[-15:]))
        return f"{'failed' if any(codes) else 'ran out of time'}, see {log}", lines

    def show(self, name: str, command: Sequence[object], seconds: float) -> bool:
        problem, _ = self.run(command, seconds)
        if problem:
            self.complain(f"{name} {problem}")
        return not problem

    def probe(self, size: int, probes: Sequence[str], seconds: float) -> None:
        """After a failure the ranks are out of step, so new ones take over the remaining probes."""
        shared = size > self.gpus > 0
        where = "the CPU" if self.cpu else "one GPU" if shared or size == 1 else "a GPU each"
        self.say(f"  {size} rank{'s' * (size > 1)} on {where}")
        deadline, probes = time.monotonic() + seconds, list(probes)
        while probes:
            with tempfile.TemporaryDirectory() as folder:
                passed = Path(folder, "passed")
                passed.touch()
                command = [sys.executable, ROOT / "profiling" / "gpu_probes.py", folder, self.out / f"traces-{size}"]
                ranks = [self.rank_variables(rank, size, shared) for rank in range(size)]
                problem, lines = self.run([*command, *probes], deadline - time.monotonic(), ranks, passed)
            if problem:
                self.complain(f"on {size}, {[*probes, 'the exit'][len(lines)]} {problem}")
            if probes[0] == "exchange":
                self.connected[size] = bool(lines)
            probes = probes[len(lines) + 1 :]
            if probes and (self.connected.get(size) is False or time.monotonic() > min(deadline, self.deadline)):
                return self.complain(f"on {size}, these did not run: {', '.join(probes)}")

    def probe_connected(self, size: int, probes: Sequence[str], seconds: float) -> None:
        """For probes that send something. They do not wait for ranks that have failed to connect before."""
        if not self.build_extension() or self.connected.get(size) is False:
            return self.complain(f"on {size}, these did not run: {', '.join(probes)}")
        self.probe(size, probes if size in self.connected else ["exchange", *probes], seconds)

    def build_extension(self) -> bool:
        if self.extension_is_built is None:
            target = ROOT / "smartmoe" / "transport" / f"_streams{sysconfig.get_config_var('EXT_SUFFIX')}"
            newest = max(source.stat().st_mtime for source in ROOT.glob("cuda/*.[ch]*"))
            fresh = target.exists() and target.stat().st_mtime >= newest
            self.extension_is_built = fresh or self.show("building the stream manager", build_command(target), 90)
        return self.extension_is_built

    def rank_variables(self, rank: int, size: int, shared: bool) -> dict[str, str]:
        device = "cpu" if self.cpu else f"cuda:{0 if shared else rank}"
        variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "DEVICE": device, "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
        if shared:  # NCCL refuses two ranks on one GPU, unless it believes that they are on different hosts
            variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
        return variables


def stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def build_command(target: Path) -> list[object]:
    """With the pybind11 that torch ships, since a bare GPU machine may have neither that package nor ninja."""
    includes = [f"-I{folder}" for folder in (sysconfig.get_path("include"), Path(torch.__file__).parent / "include")]
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", *includes]
    return [os.environ.get("CXX", "c++"), *flags, *sorted(ROOT.glob("cuda/*.cpp")), "-o", target, "-ldl"]


def layers(session: Session) -> None:
    """Layers against plain loops, with the kernels that users get."""
    session.probe(1, ["full_size", "reference", "host_syncs", "other_dtypes", "layer_in_graph", "no_fallback"], 180)


def time_experts(session: Session, seconds: float, *options: str) -> None:
    shapes = [REHEARSAL_SHAPE] if session.cpu else []
    session.show("the timing", [sys.executable, "profiling/experts.py", *shapes, *options, "--transformers"], seconds)


def experts(session: Session) -> None:
    """The experts' speed and host time, beside a plain grouped_mm layer."""
    time_experts(session, 90)


def nccl(session: Session) -> None:
    """Real NCCL between ranks."""
    results = ["full_size", "reference", "stream_race", "host_syncs", "other_dtypes"]
    session.probe_connected(2, [*results, "exchange_in_graph", "layer_in_graph", "one_context", "no_fallback"], 150)
    session.probe_connected(max(4, session.gpus), ["shadows_and_nodes", "reference"], 70)


def wrappers(session: Session) -> None:
    """Training steps under DDP and FSDP2, whose communicators run beside ours."""
    session.probe_connected(2, ["ddp", "fsdp"], 50)


def overlap(session: Session) -> None:
    """Traces in which the exchange runs beside the experts."""
    session.probe_connected(1, ["exchange_beside_gemm"], 35)
    session.probe_connected(2, ["layer_trace"], 45)
    if session.gpus > 1:
        session.show("the benchmark", on_all_gpus(session, ["profiling/benchmark.py", "8192,4096,1024,8,8"]), 75)


def on_all_gpus(session: Session, benchmark: Sequence[str]) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={session.gpus}"]
    return [*torchrun, *benchmark, "--dtype", "bfloat16", "--no-deepspeed"]


def step(session: Session) -> None:
    """Interleaved micro-batches, and the time of a whole training step."""
    session.probe_connected(2, ["interleaved"], 40)
    for wrapper in ("ddp", "fsdp") if session.gpus > 1 else ():
        benchmark = ["profiling/training_step.py", "8192,2048,768,16,8", "--layers", "4", "--wrapper", wrapper]
        session.show(f"the benchmark under {wrapper}", on_all_gpus(session, benchmark), 50)


def faults(session: Session) -> None:
    """A stalled peer ends in an error that names it."""
    session.probe_connected(2, ["stalled_peer"], 50)


def tuning(session: Session) -> None:
    """Every kernel on all its trials, and the speed of Triton's autotuned GEMMs in place of grouped_mm."""
    session.probe(1, ["kernels"], 90)
    time_experts(session, float("inf"), "--triton-gemms")


STAGES: dict[str, Callable[[Session], None]] = {
    stage.__name__: stage for stage in (layers, experts, nccl, wrappers, overlap, step, faults, tuning)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="for results, logs and traces")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--cpu", action="store_true", help="rehearse on gloo, without what needs a GPU")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if not (args.cpu or torch.cuda.is_available()):
        parser.error("torch sees no GPU")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the ranks are stopped too
    args.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M-"), dir=args.out.resolve()))
    session = Session(out, 60 * args.minutes - 10, args.cpu)
    devices = ", ".join(torch.cuda.get_device_name(gpu) for gpu in range(session.gpus)) or "the CPU"
    session.say(f"torch {torch.__version__} on {devices}; results, logs and traces go to {out}")
    for session.stage in args.stages or STAGES:
        session.say(f"\n{session.stage}: {STAGES[session.stage].__doc__}")
        STAGES[session.stage](session)
    session.say("\n".join(["", *(session.problems or ["Everything passed."])]))
    return int(bool(session.problems))


if __name__ == "__main__":
    sys.exit(main())

"""Communicators of our own exist only where NCCL keeps them in one order with torch's."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from fake.rig import on_fake_gpus

from smartmoe.cli.doctor.finding import Level
from smartmoe.cli.doctor.settings import settings
from smartmoe.transport import environment, open_transport

ORDER, REGISTER = "NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_GRAPH_REGISTER"


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """An environment of a user who has set nothing."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    monkeypatch.setattr(os, "environ", others | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    return os.environ


def test_importing_smartmoe_is_enough(variables):
    program = f"import os, smartmoe; print(os.environ['{ORDER}'], os.environ['{REGISTER}'])"
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) == "1 0\n"


def test_what_the_user_has_set_stays_and_the_doctor_warns(variables, tmp_path):
    variables[ORDER] = "0"
    (tmp_path / "nccl.conf").write_text(f"#{ORDER}=1\n{REGISTER}=1\n")
    assert environment.set_safe_values() is None
    assert variables[ORDER] == "0" and REGISTER not in variables
    warnings = [each.text for each in settings(torch.device("cuda")) if each.level == Level.WARNING]
    assert [text.split()[0] for text in warnings if "hang" in text] == [ORDER, REGISTER]


def open_where(gpu, imported_late, set_at_launch, version, complaint):
    del os.environ[ORDER]
    os.environ.update({ORDER: "1"} if set_at_launch else {})
    torch.cuda.is_initialized = lambda: imported_late and dist.get_rank() == 0
    environment.TOO_LATE, gpu.version = environment.set_safe_values(), version
    if not complaint:
        assert open_transport(dist.group.WORLD, torch.device("cpu")).name == "native"
        return
    with pytest.warns(UserWarning, match=f"{complaint}|another rank" if dist.get_rank() else complaint):
        assert open_transport(dist.group.WORLD, torch.device("cpu")).name == "c10d"
    assert not gpu.communicators


@pytest.mark.parametrize(
    ("imported_late", "set_at_launch", "version", "complaint"),
    [(True, False, 22809, "Import smartmoe first"), (True, True, 22600, None), (False, False, 22501, "than 2.26")],
)
def test_all_ranks_keep_to_torchs_communicator_if_one_cannot_order_its_launches(
    imported_late, set_at_launch, version, complaint
):
    on_fake_gpus(2, open_where, imported_late, set_at_launch, version, complaint)

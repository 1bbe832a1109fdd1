"""The layers, their order, and which of them a run takes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from preflight.errors import UsageError
from preflight.paths import PROBES


@dataclass(frozen=True)
class Layer:
    name: str
    path: Path
    alone: bool = False  # ranks do not wait for each other, so one's failure leaves the rest able to finish
    needs_group: bool = True
    imports: tuple[str, ...] = ()  # slow ones, made once before the workers are forked
    built_in: bool = True

    @property
    def needs_device(self) -> bool:
        return self.needs_group or self.name == "process_group"


_FSDP = ("torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp")

BUILT_IN = (
    Layer("rendezvous", PROBES / "01_rendezvous.py", alone=True, needs_group=False),
    Layer("environment", PROBES / "02_environment.py", alone=True, needs_group=False),
    Layer("device", PROBES / "03_device.py", alone=True, needs_group=False),
    Layer("network", PROBES / "04_network.py", needs_group=False, imports=("preflight.runner.mesh",)),
    Layer("process_group", PROBES / "05_process_group.py", needs_group=False),
    Layer("broadcast", PROBES / "06_broadcast.py"),
    Layer("ddp", PROBES / "07_ddp.py", imports=("torch._dynamo",)),
    Layer("fsdp2", PROBES / "08_fsdp2.py", imports=_FSDP),
    Layer("all_reduce", PROBES / "09_all_reduce.py"),
)
POSTMORTEM = Layer("postmortem", PROBES / "_postmortem.py", alone=True, needs_group=False)


def find(name: str, user_layers: Sequence[Layer] = ()) -> Layer:
    """A layer by its name. One that is neither built in nor the user's is probes/_NAME.py."""
    known = (*user_layers, *BUILT_IN, POSTMORTEM)
    return next((layer for layer in known if layer.name == name), Layer(name, PROBES / f"_{name}.py"))


def reasons_to_skip(layers: Sequence[Layer], only: Collection[str], skip: Collection[str]) -> dict[str, str]:
    """Why each layer that will not run is left out."""
    names = [layer.name for layer in layers]
    if unknown := [name for name in (*only, *skip) if name not in names]:
        raise UsageError(f"there is no layer {unknown[0]!r}; the layers are {', '.join(names)}")
    if "rendezvous" in skip:
        raise UsageError("rendezvous cannot be skipped: every other layer needs it")
    wanted = set(only or names)
    needed = {"rendezvous"} | (
        {"process_group"} if any(each.needs_group for each in layers if each.name in only) else set()
    )
    if clash := sorted({*only, *needed} & set(skip)):
        raise UsageError(f"--only needs {clash[0]}, which --skip leaves out")
    # A failure is reported with its environment, and a broken device should not be charged to a later layer.
    wanted |= {*needed, "environment"}
    wanted |= {"device"} if "process_group" in wanted else set()
    reasons = {}
    for layer in layers:
        if layer.name in skip:
            reasons[layer.name] = "left out by --skip"
        elif layer.name not in wanted:
            reasons[layer.name] = "left out by --only"
        elif layer.needs_group and "process_group" in skip:
            reasons[layer.name] = "needs process_group"
    return reasons

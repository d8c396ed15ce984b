"""From the names that users give devices to the devices themselves."""

import functools
import platform
import re
import sys
from collections.abc import Iterable, Sequence

from tunepool.protocol import cuda
from tunepool.protocol.errors import BadValue
from tunepool.protocol.jobs import Device


def gpus() -> tuple[Device, ...]:
    """The visible GPUs: none where there is no driver or it finds none. Any other trouble is raised."""
    try:
        return cuda.visible_gpus()
    except cuda.DriverError as error:
        if error.code in cuda.NO_GPU:
            return ()
        raise


def current_gpu() -> Device | None:
    torch = sys.modules.get("torch")
    index = torch.cuda.current_device() if torch is not None and torch.cuda.is_initialized() else 0
    return gpus()[index] if gpus() else None


@functools.cache
def _processor() -> str:
    with open("/proc/cpuinfo") as description:
        found = re.search(r"^model name\s*: (.*)", description.read(), re.MULTILINE)
    return found[1] if found else platform.machine()


def cpu(number: int) -> Device:
    return Device(f"cpu:{number}", f"cpu ({_processor()})")


def resolve(names: str | Iterable[object]) -> tuple[Device, ...]:
    if names == "all":
        if not gpus():
            raise BadValue('devices="all" found no GPU; use ["cpu"] to run without one')
        return gpus()
    if not isinstance(names, Iterable):
        raise TypeError(f'devices must be "all" or a list such as ["cuda:0"], not {names!r}')
    devices: list[Device] = []
    for name in names.split(",") if isinstance(names, str) else names:
        name = str(name).strip()
        device = cpu(sum(each.target is None for each in devices)) if name == "cpu" else _gpu(name)
        if device in devices:
            raise BadValue(f"the device {name!r} is listed twice")
        devices.append(device)
    if not devices:
        raise BadValue("the list of devices is empty")
    return tuple(devices)


def _gpu(name: str) -> Device:
    if name == "cuda" and (current := current_gpu()):
        return current
    for index, device in enumerate(gpus()):
        if name in (f"cuda:{index}", device.id):
            return device
    known = ", ".join(f'"cuda:{index}" ({device.id})' for index, device in enumerate(gpus()))
    raise BadValue(f'unknown device {name!r}: this process has "cpu" and {known or "no GPU"}')


def of_one_model(devices: Sequence[Device], model: str | None) -> tuple[Device, ...]:
    """The devices of one search. Timings of different models are never compared, so all are of one."""
    models = list(dict.fromkeys(device.model for device in devices))
    if model is None:
        current = current_gpu() if len(models) > 1 else None
        matches = [current.model if current and current.model in models else models[0]]
    else:
        matches = [model] if model in models else [each for each in models if model.lower() in each.lower()]
    if len(matches) != 1:
        trouble = "several models" if matches else "no device"
        raise BadValue(f"the GPU model {model!r} matches {trouble} in this pool, which has {models}")
    return tuple(device for device in devices if device.model == matches[0])

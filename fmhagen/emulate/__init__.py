"""Run an sm_100a kernel's own PTX on a Hopper GPU, with a software tensor core that checks the ISA's rules."""

from fmhagen.emulate.emulator import Emulator
from fmhagen.emulate.faults import EmulationFault
from fmhagen.emulate.schedule import Schedule, schedules, schedules_for, under

__all__ = ["EmulationFault", "Emulator", "Schedule", "schedules", "schedules_for", "under"]

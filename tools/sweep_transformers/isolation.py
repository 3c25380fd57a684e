"""Model types run in child processes, so that a crash or a hang is one more finding."""

import multiprocessing
import resource
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from tools.sweep_transformers.compare import Finding, Outcome, findings_of

MEMORY = 5 * 2**30
TYPES_A_PROCESS = 30  # they share its kernels' specs, which take as long to plan as a model takes to run


def sweep(types: Sequence[str], timeout: float) -> Iterator[tuple[str, list[Finding]]]:
    done = 0
    while done < len(types):
        for result in _in_one_process(types[done : done + TYPES_A_PROCESS], timeout):
            done += 1
            yield result


def _in_one_process(types: Sequence[str], timeout: float) -> Iterator[tuple[str, list[Finding]]]:
    """As far as the type that ends it."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_report, args=(types, sender))
    process.start()
    sender.close()
    try:
        for model_type in types:
            findings, alive = _receive(receiver, timeout)
            yield model_type, findings
            if not alive:
                return
    finally:
        process.kill()
        process.join()


def _receive(receiver: Connection, timeout: float) -> tuple[list[Finding], bool]:
    """Fmhagen gets longer than eager attention, as it runs more often and running out of time counts against it."""
    findings: list[Finding] = []
    at_stake = Outcome.UNBUILT
    try:
        while receiver.poll(timeout if at_stake is Outcome.UNBUILT else 5 * timeout):
            match receiver.recv():
                case None:
                    return findings, True
                case Outcome() as outcome:
                    at_stake = outcome
                case finding:
                    findings.append(finding)
    except EOFError:
        return [*findings, Finding(at_stake, "process", "crashed")], False
    return [*findings, Finding(at_stake, "process", "took too long")], False


def _report(types: Sequence[str], sender: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for model_type in types:
        for finding in findings_of(model_type, sender.send):
            sender.send(finding)
        sender.send(None)

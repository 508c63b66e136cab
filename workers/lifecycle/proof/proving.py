"""Loads a version so that it gives its recorded answers, or refuses to."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from django.conf import settings
from django.utils import timezone

from batchline.core.data.generation import generates
from batchline.core.errors import BadRequest, BatchlineError, Cancelled, InvalidConfig, Unavailable
from batchline.core.versions import Version
from registry.models import Proof
from registry.versions import samples
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.execution.instance import Instance
from workers.lifecycle.inspection.tolerance import tolerance_for
from workers.lifecycle.instances import start_instance
from workers.lifecycle.proof import record
from workers.lifecycle.proof.answers import Answer, Answers
from workers.lifecycle.proof.comparison import Comparison, Difference
from workers.lifecycle.proof.guards import Guarded, closed_on_error
from workers.lifecycle.proof.packages import Installed
from workers.logs import version_log
from workers.memory.gpu import gpu_of
from workers.supervision.shared_state import Deadline

Start = Callable[[Environment | None], Instance]
# A Python, and the releases of packages by name.
Releases = tuple[str, dict[str, str]]

_SAME = "it gives its recorded answers"
_NO_ANSWERS = "it has no answers to compare"
_WAY_OUT = (
    "To accept these packages, register its files again, or name all its outputs in varying_outputs"
)
_UNNAMED = "A package that the version does not name is fetched only from BATCHLINE_PACKAGE_INDEX"
_REBUILT = "So it runs in the recorded packages."
_CLEARED = "The recorded packages now give the same."

# The versions that this process has had to run in their recorded packages, by uid, each with how
# its usual packages differed. They go there at once while that stays so.
_rebuilt: dict[str, dict[str, str]] = {}


class OtherAnswers(InvalidConfig):
    """This worker cannot run a version so that it gives its recorded answers."""


def load_proved(
    version: Version,
    folder: Path,
    device: str,
    environment: Environment | None,
    start: Start,
    deadline: Deadline,
    inherited: Releases | None = None,
) -> Instance:
    """Return an instance that gives the version's recorded answers, recording them if it is new.

    `environment` is where the version usually runs. If it answers otherwise there, it runs in the
    packages that were recorded. Raise BatchlineError if it can do neither. A version with no proof
    runs in `inherited`, if that is given.
    """
    # No Python package computes these versions' answers.
    if version.config.runtime in ("remote", "gguf"):
        return start(environment)
    return _Load(version, folder, device, start, deadline).load(environment, inherited)


def serving_environment(
    version: Version, folder: Path, device: str, environment: Environment | None
) -> Environment | None:
    """Return where `load_proved` would run a version. That takes a load if its packages differ."""
    proof = record.find_proof(version)
    if not (proof and Installed.read(environment).changes(proof.python, proof.packages)):
        return environment
    started = []

    def start(chosen: Environment | None) -> Instance:
        started.append(chosen)
        return start_instance(version, folder, device, chosen, shared=False)

    load_proved(version, folder, device, environment, start, Deadline()).close()
    return started[-1]


class _Load:
    """One load of one version. Each instance that it starts is either returned or closed."""

    def __init__(
        self, version: Version, folder: Path, device: str, start: Start, deadline: Deadline
    ) -> None:
        self._version = version
        self._folder = folder
        self._device = device
        # GPUs of one model round alike, whatever their numbers.
        self._device_name = gpu.name if (gpu := gpu_of(device)) else "cpu"
        self._provider = Provider(version, folder, device)
        self._start = start
        self._deadline = deadline
        self._log = version_log(version.uid, str(version))

    def load(self, environment: Environment | None, inherited: Releases | None = None) -> Instance:
        if (proof := record.find_proof(self._version)) is None:
            return self._load_first(environment, inherited)
        changes = Installed.read(environment).changes(proof.python, proof.packages)
        if not changes:
            return self._load_recorded(proof, environment)
        # It is forgotten until this load succeeds, so that a failure leads to a new trial.
        if _rebuilt.pop(self._version.uid, None) != changes:
            return self._load_changed(proof, environment, changes)
        instance = self._load_recorded(proof, self._build(proof), repeat=False)
        _rebuilt[self._version.uid] = changes
        return instance

    def _load_first(self, environment: Environment | None, inherited: Releases | None) -> Instance:
        """Load a version that has no proof, and record one."""
        if inherited:
            environment = self._provider.from_releases(*inherited)
        instance, saved = self._start_and_record(environment)
        if saved:
            return instance
        instance.close()
        return self.load(environment)

    def _load_changed(
        self, proof: Proof, environment: Environment | None, changes: dict[str, str]
    ) -> Instance:
        """Try a version on packages other than its recorded ones, and fall back on those."""
        outdated = record.is_outdated(proof, self._version)
        with ExitStack() as trial:
            instance, answers, doubt = self._try(proof, environment, trial)
            same = _SAME if proof.items else _NO_ANSWERS
            found = f"with {self._describe(proof, changes)}, {doubt.text if doubt else same}"
            self._log.write(_sentence(found))
            if instance and not doubt:
                self._conclude(proof, found)
                trial.pop_all()
                return instance
            try:
                rebuilt = self._build(proof)
            except InvalidConfig as error:
                found += f"; {error!s:.500}".rstrip(".")
                if instance and not proof.items:
                    found += f". {_WAY_OUT}"
                if not instance or not proof.items or (doubt and doubt.certain):
                    self._conclude(proof, found, "So it is not served.")
                    raise (OtherAnswers if instance else InvalidConfig)(found) from error
                self._conclude(proof, found, "Nothing shows it to be wrong, so it is served.")
                trial.pop_all()
                return instance
        # One in the worker's process gives back its memory with the last reference to it.
        refusal = OtherAnswers if instance else InvalidConfig
        del instance
        try:
            instance = self._load_recorded(proof, rebuilt, repeat=False)
        except BadRequest as error:
            found += f"; in the recorded packages that could be fetched, {error!s:.500}".rstrip(".")
            if self._version.trusted and not settings.BATCHLINE_PACKAGE_INDEX:
                found += f". {_UNNAMED}"
            self._conclude(proof, found, "So it is not served.")
            raise refusal(found) from error
        judges = answers and not outdated and proof.device == self._device_name
        with closed_on_error(instance):
            cleared = judges and self._repeat(proof, instance, answers)
        self._conclude(proof, found, _CLEARED if cleared else _REBUILT)
        # Once the record has new answers, the usual packages get another trial.
        if not (cleared or outdated):
            _rebuilt[self._version.uid] = changes
        return self._if_alive(instance, rebuilt)

    def _try(
        self, proof: Proof, environment: Environment | None, trial: ExitStack
    ) -> tuple[Instance | None, list[Answer], Difference | None]:
        """Start an instance that `trial` closes. Return it, its answers and any doubt of them."""
        try:
            instance = trial.enter_context(closing(self._start(environment)))
        except (Unavailable, Cancelled):
            raise
        except BatchlineError as error:
            return None, [], Difference(None, f"it does not load ({error!s:.300})")
        recorded, rules = Answers.decode(proof.answers), self._rules(proof)
        answers = self._ask(instance, recorded)
        doubts = rules.differences(recorded, answers)
        if all(spec.name in rules.ignored for spec in self._version.signature.outputs):
            return instance, answers, next(iter(doubts), None)
        if not rules.compares_any(recorded):
            doubts.append(Difference(None, _NO_ANSWERS, certain=False))
        if record.is_outdated(proof, self._version):
            doubts.append(Difference(None, "its edited examples are not recorded", certain=False))
        return instance, answers, next(iter(doubts), None)

    def _load_recorded(
        self, proof: Proof, environment: Environment | None, repeat: bool = True
    ) -> Instance:
        """Load a version in its recorded packages, which need no proof on its recorded device."""
        installed = Installed.read(environment)
        changes = installed.changes(proof.python, proof.packages)
        if not self._version.trusted:
            # Only code can need a package that a build has left out.
            changes = {name: text for name, text in changes.items() if installed.release(name)}
        if changes or proof.device != self._device_name:
            with closed_on_error(self._start(environment)) as instance:
                self._check_strictly(proof, instance, environment, changes)
            return instance
        if record.is_outdated(proof, self._version):
            return self._start_and_record(environment, proof)[0]
        instance = self._start(environment)
        if repeat and record.is_due_to_repeat(proof, self._version):
            with closed_on_error(instance):
                self._repeat(proof, instance)
        return self._if_alive(instance, environment)

    def _check_strictly(
        self,
        proof: Proof,
        instance: Instance,
        environment: Environment | None,
        changes: dict[str, str],
    ) -> None:
        """Raise OtherAnswers if an instance's answers differ, where no other packages can help."""
        version, rules, recorded = self._version, self._rules(proof), Answers.decode(proof.answers)
        answers = self._ask(instance, recorded)
        wrong = [each for each in rules.differences(recorded, answers) if each.certain]
        if wrong and version.trusted and proof.device == "cpu" and not changes:
            # Its code may read a clock or a database, so ask what a CPU answers now.
            with closing(start_instance(version, self._folder, "cpu", environment, False)) as cpu:
                recorded = recorded.updated(self._ask(cpu, recorded))
            wrong = [each for each in rules.differences(recorded, answers) if each.certain]
        result = wrong[0].text if wrong else _SAME if proof.items else _NO_ANSWERS
        found = f"with {self._describe(proof, changes)}, {result}"
        self._log.write(_sentence(found))
        self._conclude(proof, found, "So it is not served." if wrong else "")
        if wrong:
            raise OtherAnswers(found)

    def _repeat(self, proof: Proof, instance: Instance, tried: list[Answer] | None = None) -> bool:
        """Run the items where they were recorded, and record what a clock or a database changed.

        `tried` is what other packages have just answered. Return whether that is now right.
        """
        recorded, rules = Answers.decode(proof.answers), self._rules(proof)
        answers = self._ask(instance, recorded)
        found, now = rules.differences(recorded, answers), recorded.updated(answers)
        cleared = tried is None or not rules.differences(now, tried)
        if found:
            self._log.write(f"In the recorded packages, {found[0].text}.")
        if not self._version.trusted:
            return False
        # An output that other packages are seen to get wrong is given no benefit of the doubt.
        names = {each.output for each in found if each.output and cleared}
        with record.best_effort(self._version):
            record.update_proof(
                proof,
                **({"answers": now.encode()} if found else {}),
                changing_outputs=sorted({*proof.changing_outputs, *names}),
                repeated_at=timezone.now(),
            )
        return cleared

    def _start_and_record(
        self, environment: Environment | None, old: Proof | None = None
    ) -> tuple[Instance, bool]:
        """Start an instance and record its answers. Return it, and what `save_proof` did."""
        installed = Installed.read(environment)
        tolerance = tolerance_for(self._version.config, self._device)
        sample = samples.find_sample(self._version.uid)
        with closed_on_error(self._start(environment)) as instance:
            answers = Guarded(instance, self._deadline).take_answers(tolerance, sample)
        instance = self._if_alive(instance, environment)
        with closed_on_error(instance):
            if old and old.items and not answers.items:
                # Edited examples that fail must not cost it the answers that it has.
                answers = Answers.decode(old.answers)
            saved = record.save_proof(instance, answers, installed, self._device_name, bool(old))
        return instance, saved

    def _ask(self, instance: Instance, recorded: Answers) -> list[Answer]:
        return Guarded(instance, self._deadline).ask(recorded)

    def _if_alive(self, instance: Instance, environment: Environment | None) -> Instance:
        """Return the instance, or a new one if a recorded item has ended its process."""
        if instance.alive:
            return instance
        instance.close()
        return self._start(environment)

    def _rules(self, proof: Proof) -> Comparison:
        config = self._version.config
        return Comparison(
            max(tolerance_for(config, device) for device in (proof.device, self._device)),
            other_device=proof.device != self._device_name,
            generates=generates(self._version.signature),
            ignored=config.varying_outputs,
            changing=proof.changing_outputs,
            private=samples.has_rows(self._version.uid),
        )

    def _build(self, proof: Proof) -> Environment:
        return self._provider.from_releases(proof.python, proof.packages)

    def _describe(self, proof: Proof, changes: dict[str, str]) -> str:
        texts = [*changes.values()]
        texts = [*texts[:5], f"{len(texts) - 5} more changes"] if texts[6:] else texts
        if proof.device != self._device_name:
            texts.append(f"the device {self._device_name} in place of {proof.device}")
        return ", ".join(texts)

    def _conclude(self, proof: Proof, found: str, conclusion: str = "") -> None:
        """Log what follows from a check, and store it for the version's page."""
        if conclusion:
            self._log.write(conclusion)
        with record.best_effort(self._version):
            record.note_check(proof, f"{_sentence(found)} {conclusion}".strip())


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."

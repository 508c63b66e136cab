"""Parses requirements, and says which of them need no trust."""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from batchline.core.config.environment import PYTHONS
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import Forbidden, InvalidConfig

# The frameworks whose exact releases need no trust, each with the module that it installs.
KNOWN_FRAMEWORKS = {
    "av": "av",
    "catboost": "catboost",
    "joblib": "joblib",
    "lightgbm": "lightgbm",
    "ml-dtypes": "ml_dtypes",
    "numpy": "numpy",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "pandas": "pandas",
    "pillow": "PIL",
    "pyarrow": "pyarrow",
    "safetensors": "safetensors",
    "scikit-learn": "sklearn",
    "scipy": "scipy",
    "skops": "skops",
    "tensorflow": "tensorflow",
    "tokenizers": "tokenizers",
    "torch": "torch",
    "transformers": "transformers",
    "xgboost": "xgboost",
}
# Other builds of a framework, which install the same module.
VARIANTS = {
    "mlflow": "mlflow-skinny",
    "onnxruntime-gpu": "onnxruntime",
    "tensorflow-cpu": "tensorflow",
    "xgboost-cpu": "xgboost",
}
# Earlier releases can be made to run a file's code, whatever types it lists.
SAFE_SKOPS = Requirement("skops>=0.13")
# The releases that the `transformers` runtime runs on. They read what other releases saved.
TRANSFORMERS_RELEASES = ("transformers>=5.27,<6", "torch>=2.6", "tokenizers>=0.15.1,<1")
HOW_TO_TRUST = (
    "If you trust it, say so with --trust-code, `trust_code` in the API or 'Trust its code' in the "
    "admin; the API and the admin also need BATCHLINE_ALLOW_CODE=1 on the server, and the "
    "permission to trust code"
)

_MAX_LENGTH = 500
# It leaves out what a requirements file gives a meaning to: line ends, `\`, `$` and comments.
_PLAIN = re.compile(r"(?!.* [#-])[A-Za-z0-9][\w .,;:'\"()\[\]<>=!~*+@/%&?#-]*", re.ASCII)


def parse_requirement(text: str, place: str) -> Requirement:
    """Parse one PEP 508 requirement. Raise InvalidConfig for all else, such as a pip option."""
    text = text.strip().replace("\t", " ")
    try:
        if len(text) > _MAX_LENGTH or not _PLAIN.fullmatch(text):
            raise InvalidRequirement(text)
        requirement = Requirement(text)
        if requirement.marker:
            requirement.marker.evaluate()
    except (ValueError, KeyError, RecursionError):
        shown = without_credentials(text)[:200]
        problem = f"expected a requirement such as scikit-learn==1.3.2, got {shown!r}"
        raise InvalidConfig(problem, place) from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def configured_requirements(config: VersionConfig) -> list[Requirement]:
    """Check a config's `environment`, and return its requirements."""
    if config.environment is None:
        return []
    python, texts = config.environment.python, config.environment.requirements or ()
    if python not in (None, *PYTHONS):
        problem = f"expected one of {', '.join(PYTHONS)}; got {python!r:.40}"
        raise InvalidConfig(problem, "environment.python")
    if config.runtime in ("pipeline", "remote") and (python or texts):
        raise InvalidConfig(f"a {config.runtime} version loads no model here", "environment")
    if config.runtime == "gguf" and (python or texts):
        raise InvalidConfig("a gguf version runs in llama.cpp, not in Python", "environment")
    return [parse_requirement(t, f"environment.requirements[{i}]") for i, t in enumerate(texts)]


def framework_of(name: str) -> str:
    """Return the usual name of a package, of which `name` may be another build."""
    return VARIANTS.get(name, name)


def exact_release(requirement: Requirement) -> Release | None:
    """Return the one release that a requirement names, if it does."""
    for specifier in requirement.specifier:
        if specifier.operator == "==" and not specifier.version.endswith("*"):
            return Release(specifier.version)
    return None


def needs_trust(requirement: Requirement) -> bool:
    """Return whether a requirement is anything but an exact release of a known framework."""
    release = exact_release(requirement)
    if release is None or requirement.extras:
        return True
    if requirement.name == SAFE_SKOPS.name:
        return release not in SAFE_SKOPS.specifier
    return framework_of(requirement.name) not in KNOWN_FRAMEWORKS


def check_trust(config: VersionConfig, trusted: bool) -> None:
    """Raise Forbidden if a config has a requirement that is code, and is not trusted."""
    for index, requirement in enumerate(configured_requirements(config)):
        if needs_trust(requirement) and not trusted:
            raise Forbidden(
                f"{without_credentials(str(requirement))} counts as code, since it is not an exact "
                f"release of a known framework. {HOW_TO_TRUST}",
                f"environment.requirements[{index}]",
            )


def without_credentials(text: str) -> str:
    """Hide the user, password and query of each URL in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "****@", text)
    return re.sub(r"(://[^\s?]{0,2000}\?)[^\s`'\")]+", r"\1****", text)

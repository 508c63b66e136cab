"""Adds Django system checks for the installation and its settings."""

from importlib.metadata import distributions

from django.conf import settings
from django.core import checks

# Unrelated projects whose top-level package is also named `inference`.
_NAMESAKES = ("inference", "inference-core", "inference-cpu", "inference-gpu")


def check_namesakes(**_: object) -> list[checks.CheckMessage]:
    """Warn if another distribution has installed a package that is also named `inference`."""
    return [
        checks.Warning(
            f"the unrelated distribution {name!r} is installed, and its package `inference` "
            "overwrites batchline's",
            hint="install batchline in an environment of its own",
            id="batchline.W001",
        )
        for name in _NAMESAKES
        if any(distributions(name=name))
    ]


def check_hosts(**_: object) -> list[checks.CheckMessage]:
    """Warn if the admin answers under any host name."""
    if "*" not in settings.ALLOWED_HOSTS:
        return []
    hint = "set BATCHLINE_ALLOWED_HOSTS to the names that callers use"
    return [checks.Warning("the admin answers under any host name", hint, id="batchline.W002")]


def check_sso_groups(**_: object) -> list[checks.CheckMessage]:
    """Warn if single sign-on is on, and no group of the provider's gives access."""
    mapped = settings.BATCHLINE_OIDC_GROUPS or settings.BATCHLINE_OIDC_SUPERUSERS
    if mapped or not settings.BATCHLINE_OIDC_ISSUER:
        return []
    hint = "say in BATCHLINE_OIDC_GROUPS what the provider's groups give, as in ml=publisher"
    return [checks.Warning("single sign-on lets nobody in", hint, id="batchline.W003")]


checks.register(check_namesakes)
checks.register(check_sso_groups)
checks.register(check_hosts, checks.Tags.security, deploy=True)

"""Defines Django's settings. Nothing else in the server reads the BATCHLINE_* variables."""

import base64
import ipaddress
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import dj_database_url
import msgspec

from batchline.core.data.limits import Limits
from batchline.core.errors import BatchlineError
from batchline.core.names import NAME_PATTERN
from batchline.home import Home

BATCHLINE_HOME = Home.from_environment()
_variables = BATCHLINE_HOME.shared_settings() | dict(os.environ)


def _text(name: str, default: str = "") -> str:
    return _variables.get(f"BATCHLINE_{name}", "").strip() or default


def _list(name: str) -> list[str]:
    return [part.strip() for part in _text(name).split(",") if part.strip()]


def _count(name: str, default: int) -> int:
    text = _text(name, str(default))
    if not text.isdecimal() or int(text) < 1:
        raise BatchlineError(f"expected a whole number above 0, got {text!r}", f"BATCHLINE_{name}")
    return int(text)


def _count_if_set(name: str) -> int | None:
    return _count(name, 0) if _text(name) else None


def _choice(name: str, *choices: str) -> str:
    """Return the setting, which must be one of `choices`. The first is the default."""
    text = _text(name, choices[0])
    if text.lower() not in choices:
        raise BatchlineError(f"expected {', '.join(choices)}; got {text!r}", f"BATCHLINE_{name}")
    return text.lower()


def _flag(name: str, default: str = "0") -> bool:
    text = _text(name, default)
    try:
        return msgspec.convert(text, bool, strict=False)
    except msgspec.ValidationError:
        raise BatchlineError(f"expected 1 or 0, got {text!r}", f"BATCHLINE_{name}") from None


def _networks(name: str) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(text, strict=False) for text in _list(name)]
    except ValueError as error:
        raise BatchlineError(str(error), f"BATCHLINE_{name}") from None


def _secrets(name: str) -> list[bytes]:
    texts = _list(name)
    for text in texts:
        if not re.fullmatch(r"whsec_[A-Za-z0-9+/]{32,}={0,2}", text) or len(text) % 4 != 2:
            message = "expected whsec_ and then the base64 of 24 random bytes or more"
            raise BatchlineError(message, f"BATCHLINE_{name}")
    return [base64.b64decode(text.removeprefix("whsec_")) for text in texts]


def _pools(name: str) -> list[str]:
    for pool in _list(name):
        if not re.fullmatch(NAME_PATTERN, pool):
            message = f"expected pools' names with commas between them, got {pool!r}"
            raise BatchlineError(message, f"BATCHLINE_{name}")
    return _list(name)


def _pool_urls(name: str) -> dict[str, str]:
    """Return the URL of each pool in `POOL=URL,POOL=URL`. No error quotes a URL's password."""
    urls: dict[str, str] = {}
    # A Sentinel URL has commas of its own.
    parts = re.split(r",[,\s]*(?=[^,=/:@?]*=|[\w+]+://|$)", _text(name))
    for position, part in enumerate(filter(None, parts), 1):
        found = re.fullmatch(rf"({NAME_PATTERN})\s*=\s*(\S+)\s*", part)
        if not found or not re.match(r"(rediss?(\+sentinel)?|unix)://", found[2]):
            message = f"entry {position} is not a pool's name, '=' and a Redis URL, as in "
            raise BatchlineError(f"{message}gpu=redis://HOST:6379/0", f"BATCHLINE_{name}")
        if found[1] in urls:
            raise BatchlineError(f"names the pool {found[1]!r} twice", f"BATCHLINE_{name}")
        urls[found[1]] = found[2]
    return urls


def _path_prefix(text: str) -> str:
    """Return a prefix as `/a/b`, or "" for none."""
    if not (text := text.strip("/")):
        return ""
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", part, re.ASCII) for part in text.split("/")):
        raise BatchlineError(f"expected a path such as /ml, got {text!r}", "BATCHLINE_PATH_PREFIX")
    return f"/{text}"


def _issuer(url: str) -> str:
    if url and not re.fullmatch(
        r"(https://[^/?#@\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/[^?#\s]*)?", url
    ):
        message = "expected an https:// address, or http:// on localhost"
        raise BatchlineError(message, "BATCHLINE_OIDC_ISSUER")
    return url.removesuffix("/.well-known/openid-configuration").rstrip("/")


def _group_pair(entry: str) -> tuple[str, str]:
    """Return a provider's group and the role or team that it gives, from `THEIRS=OURS`."""
    theirs, _, ours = (unquote(part.strip()) for part in entry.rpartition("="))
    if not (theirs and ours and ours.count("*") <= theirs.count("*") <= 1):
        message = f"expected GROUP=ROLE, GROUP=TEAM or a pattern such as ml-*=*, got {entry!r}"
        raise BatchlineError(message, "BATCHLINE_OIDC_GROUPS")
    return theirs, ours


def _caps(name: str) -> dict[str, int]:
    """Return the number of each entry `TEAM=NUMBER`, and under "" that of a bare `NUMBER`."""
    caps = {}
    for entry in _list(name):
        team, _, number = (part.strip() for part in entry.rpartition("="))
        if not number.isdecimal() or int(number) < 1 or team in caps:
            message = f"expected NUMBER once, and TEAM=NUMBER once for each team; got {entry!r}"
            raise BatchlineError(message, f"BATCHLINE_{name}")
        caps[team] = int(number)
    return caps


def _database(url: str) -> dict[str, Any]:
    if not url:
        database = {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(BATCHLINE_HOME.path / "db.sqlite3"),
        }
    elif urlsplit(url).scheme in ("postgres", "postgresql", "sqlite"):
        database = dict(dj_database_url.parse(url))  # type: ignore[arg-type]
    else:
        raise BatchlineError("expected a postgres:// or sqlite:// URL", "BATCHLINE_DATABASE_URL")
    defaults: dict[str, Any] = {"connect_timeout": 3, "tcp_user_timeout": 10_000}
    if database["ENGINE"].endswith("sqlite3"):
        # A deferred transaction that reads and then writes fails at once beside another writer.
        defaults = {
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
            # Some builds of SQLite do not sync a commit to the log by default.
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON",
        }
    given: Any = database.get("OPTIONS", {})
    return database | {"OPTIONS": defaults | given}


def _storage(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    if parts.scheme in ("", "file"):
        location = unquote(parts.path) or str(BATCHLINE_HOME.path / "artifacts")
        backend = "registry.artifacts.storage.SyncedStorage"
        return {"BACKEND": backend, "OPTIONS": {"location": location}}
    if parts.scheme != "s3":
        raise BatchlineError("expected an s3:// or file:// URL", "BATCHLINE_STORAGE_URL")
    return {"BACKEND": "storages.backends.s3.S3Storage", "OPTIONS": _bucket(url, "STORAGE_URL")}


def _bucket(url: str, name: str) -> dict[str, Any]:
    """Return django-storages' options for a URL in the setting `name`."""
    parts = urlsplit(url)
    if parts.scheme != "s3" or not parts.hostname:
        raise BatchlineError("expected s3://BUCKET/PREFIX", f"BATCHLINE_{name}")
    options: dict[str, Any] = {
        "bucket_name": parts.hostname,
        "location": parts.path.strip("/"),
        # Without this, django-storages holds a whole file in memory while it is read.
        "max_memory_size": 8 * 2**20,
    }
    if parts.username:
        options |= {"access_key": unquote(parts.username)}
        options |= {"secret_key": unquote(parts.password or "")}
    return options | dict(parse_qsl(parts.query))


BATCHLINE_OWN_REDIS = not _text("REDIS_URL")
BATCHLINE_REDIS_URL = _text("REDIS_URL") or f"unix://{BATCHLINE_HOME.redis_socket}"
BATCHLINE_POOL_REDIS_URLS = _pool_urls("POOL_REDIS_URLS")
BATCHLINE_RESULT_TTL_SECONDS = _count("RESULT_TTL_SECONDS", 24 * 3600)
BATCHLINE_REQUEST_TIMEOUT_SECONDS = _count("REQUEST_TIMEOUT_SECONDS", 6 * 3600)
BATCHLINE_STALE_SECONDS = _count("STALE_SECONDS", 300)
BATCHLINE_SILENCE_SECONDS = _count("SILENCE_SECONDS", 60)
# Just above a version's default timeout_ms.
BATCHLINE_SHUTDOWN_SECONDS = _count("SHUTDOWN_SECONDS", 35)
BATCHLINE_SCALE_TO_ZERO_POOLS = _pools("SCALE_TO_ZERO_POOLS")
BATCHLINE_WAKE_SECONDS = _count("WAKE_SECONDS", 600)

BATCHLINE_ALLOW_CODE = _flag("ALLOW_CODE")
BATCHLINE_MODEL_VARIABLES = _list("MODEL_VARIABLES")
BATCHLINE_ALLOWED_URLS = _list("ALLOWED_URLS")
BATCHLINE_CALLBACK_URLS = _list("CALLBACK_URLS")
BATCHLINE_CALLBACK_SECRETS = _secrets("CALLBACK_SECRETS")
BATCHLINE_REMOTE_TOKENS = _list("REMOTE_TOKENS")
BATCHLINE_TRUSTED_PROXIES = _networks("TRUSTED_PROXIES")
BATCHLINE_TRACES_URL = _text("TRACES_URL")
BATCHLINE_PATH_PREFIX = _path_prefix(_text("PATH_PREFIX"))

BATCHLINE_OIDC_ISSUER = _issuer(_text("OIDC_ISSUER"))
BATCHLINE_OIDC_CLIENT_ID = _text("OIDC_CLIENT_ID")
BATCHLINE_OIDC_CLIENT_SECRET = _text("OIDC_CLIENT_SECRET")
BATCHLINE_OIDC_GROUPS = [_group_pair(entry) for entry in _list("OIDC_GROUPS")]
BATCHLINE_OIDC_SUPERUSERS = [unquote(group) for group in _list("OIDC_SUPERUSERS")]
BATCHLINE_OIDC_GROUPS_CLAIM = _text("OIDC_GROUPS_CLAIM", "groups")
BATCHLINE_OIDC_SCOPES = ["openid", "profile", "email", *_list("OIDC_EXTRA_SCOPES")]
BATCHLINE_OIDC_SESSION_SECONDS = _count("OIDC_SESSION_SECONDS", 8 * 3600)
BATCHLINE_OIDC_KEY_DAYS = min(_count("OIDC_KEY_DAYS", 30), 36_500)
BATCHLINE_PASSWORDS = _flag("PASSWORDS", "1")
if BATCHLINE_OIDC_ISSUER and not (BATCHLINE_OIDC_CLIENT_ID and BATCHLINE_OIDC_CLIENT_SECRET):
    _needs = "it needs BATCHLINE_OIDC_CLIENT_ID and BATCHLINE_OIDC_CLIENT_SECRET too"
    raise BatchlineError(_needs, "BATCHLINE_OIDC_ISSUER")
if not (BATCHLINE_PASSWORDS or BATCHLINE_OIDC_ISSUER):
    raise BatchlineError("nobody could log in: set BATCHLINE_OIDC_ISSUER", "BATCHLINE_PASSWORDS")

BATCHLINE_LIMITS = Limits(
    max_body_bytes=_count("MAX_BODY_BYTES", Limits.max_body_bytes),
    max_items=_count("MAX_ITEMS", Limits.max_items),
    max_elements=_count("MAX_ELEMENTS", Limits.max_elements),
    max_depth=_count("MAX_DEPTH", Limits.max_depth),
)
BATCHLINE_BODY_MEMORY_BYTES = _count(
    "BODY_MEMORY_BYTES", 8 * max(BATCHLINE_LIMITS.max_body_bytes, Limits.max_body_bytes)
)
BATCHLINE_LOG_BUFFER_BYTES = _count("LOG_BUFFER_BYTES", 128 * 2**20)
BATCHLINE_MAX_UPLOAD_BYTES = _count("MAX_UPLOAD_BYTES", 32 * 2**30)
BATCHLINE_MAX_UNPACKED_BYTES = _count("MAX_UNPACKED_BYTES", 64 * 2**30)
BATCHLINE_MAX_FILES = _count("MAX_FILES", 10_000)
BATCHLINE_MAX_JOB_BYTES = _count("MAX_JOB_BYTES", 8 * 2**30)
BATCHLINE_MAX_JOB_STORAGE_BYTES = _caps("MAX_JOB_STORAGE_BYTES")
BATCHLINE_JOB_TTL_SECONDS = _count("JOB_TTL_SECONDS", 7 * 24 * 3600)
BATCHLINE_JOBS_AT_ONCE = _count("JOBS_AT_ONCE", 4)
BATCHLINE_JOB_INPUT_URLS = [_bucket(url, "JOB_INPUT_URLS") for url in _list("JOB_INPUT_URLS")]
BATCHLINE_JOB_OUTPUT_URLS = [_bucket(url, "JOB_OUTPUT_URLS") for url in _list("JOB_OUTPUT_URLS")]

BATCHLINE_WORKER_MEMORY_BYTES = _count_if_set("WORKER_MEMORY_BYTES")
BATCHLINE_WORKER_GPU_MEMORY_BYTES = _count_if_set("WORKER_GPU_MEMORY_BYTES")
BATCHLINE_WORKER_MAX_VERSIONS = _count("WORKER_MAX_VERSIONS", 1000)
BATCHLINE_CACHE_BYTES = _count("CACHE_BYTES", 64 * 2**30)

BATCHLINE_ENVIRONMENTS = (
    Path(_text("ENVIRONMENTS") or BATCHLINE_HOME.path / "environments").expanduser().resolve()
)
BATCHLINE_BUILD = _flag("BUILD", "1")
BATCHLINE_PACKAGE_INDEX = _text("PACKAGE_INDEX")
BATCHLINE_CONDA_CHANNEL = _text("CONDA_CHANNEL")
BATCHLINE_LLAMA_SERVER = _text("LLAMA_SERVER")
BATCHLINE_BUILD_TIMEOUT_SECONDS = _count("BUILD_TIMEOUT_SECONDS", 1800)
BATCHLINE_BUILD_BYTES = _count("BUILD_BYTES", 32 * 2**30)
BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS = _count("OPTIMIZE_TIMEOUT_SECONDS", 3600)

SECRET_KEY = _text("SECRET_KEY") or BATCHLINE_HOME.secret_key()
DEBUG = False
# With none named, any may reach the server: every route but health needs a key or a log-in.
ALLOWED_HOSTS = _list("ALLOWED_HOSTS") or ["*"]
if _flag("HTTPS"):
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
if BATCHLINE_PATH_PREFIX:
    FORCE_SCRIPT_NAME = SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = BATCHLINE_PATH_PREFIX
    # A Django site at the host's root sends its cookies here too, and they would win.
    SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = "batchline_sessionid", "batchline_csrftoken"
# HSTS for subdomains and for browsers' preload lists binds a whole domain, so its owner decides.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

DATABASES = {"default": _database(_text("DATABASE_URL"))}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
STORAGES = {
    "default": _storage(_text("STORAGE_URL")),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
DATA_UPLOAD_MAX_MEMORY_SIZE = BATCHLINE_LIMITS.max_body_bytes
DATA_UPLOAD_MAX_NUMBER_FILES = BATCHLINE_MAX_FILES
DATA_UPLOAD_MAX_NUMBER_FIELDS = 20_000

INSTALLED_APPS = [
    "registry",
    "inference",
    "workers",
    "registry.admin_site.AdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_htmx",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "batchline.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
AUTHENTICATION_BACKENDS = [
    *(["django.contrib.auth.backends.ModelBackend"] if BATCHLINE_PASSWORDS else []),
    *(["registry.auth.sso.backend.SsoBackend"] if BATCHLINE_OIDC_ISSUER else []),
]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
MESSAGE_STORAGE = "registry.messages.MessageStorage"
LOGIN_URL = f"{BATCHLINE_PATH_PREFIX}/admin/login/"
STATIC_URL = f"{BATCHLINE_PATH_PREFIX}/static/"
WHITENOISE_USE_FINDERS = True
USE_I18N = False
TIME_ZONE = "UTC"

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["registry.api.access.KeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["registry.api.access.CanManage"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "registry.api.negotiation.AlwaysJson",
    "DEFAULT_SCHEMA_CLASS": "inference.openapi.autoschema.AutoSchema",
    "EXCEPTION_HANDLER": "registry.api.errors.handle_exception",
    "UNAUTHENTICATED_USER": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "batchline",
    "DESCRIPTION": "Press Authorize and give an API key to send requests from this page. "
    "For one version's real inputs and examples, open "
    f"`{BATCHLINE_PATH_PREFIX}/api/docs/?model=NAME`.",
    "OAS_VERSION": "3.1.0",
    "PREPROCESSING_HOOKS": ["inference.openapi.hooks.choose_endpoints"],
    "POSTPROCESSING_HOOKS": [
        "drf_spectacular.hooks.postprocess_schema_enum_id_removal",
        "inference.openapi.hooks.add_other_routes",
    ],
    "PARSER_WHITELIST": ["rest_framework.parsers.JSONParser"],
    "COMPONENT_SPLIT_PATCH": False,
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
    "SORT_OPERATIONS": False,
    "SORT_OPERATION_PARAMETERS": False,
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "main": {
            "()": "batchline.logs.formatter",
            "style": _choice("LOG_FORMAT", "auto", "json", "text"),
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "main"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        **{
            name: {"level": _choice("LOG_LEVEL", "info", "debug", "warning", "error").upper()}
            for name in ("batchline", "registry", "inference", "workers")
        },
    },
}

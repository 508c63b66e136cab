"""Which key is calling, and which version it means."""

from batchline.core.errors import BatchlineError, Unauthenticated
from batchline.core.names import parse_ref
from batchline.core.versions import Version
from inference.serving.context import serving_context
from registry.auth.keys import Caller, find_caller
from registry.versions.resolve import resolve

_MAX_TOKEN_LENGTH = 200


class LoggedIn(str):
    """Stands where a key would, for a user of the admin. A header can only give a plain `str`."""

    caller: Caller


async def authenticate(token: str) -> Caller:
    """The quick check before a body is read. A key revoked a moment ago may still pass it.

    Whatever acts on a request goes on to `submit`, `current_caller` or `current_version`, which
    no revoked key passes.
    """
    try:
        return await cached_caller(token)
    except BatchlineError:
        if not await serving_context().registry_cache.sync():
            raise
    return await cached_caller(token)


async def current_caller(token: str) -> Caller:
    await serving_context().registry_cache.sync()
    return await cached_caller(token)


async def current_version(token: str, ref: str) -> Version:
    """The ready version that `ref` names now, if this key may use it."""
    return await cached_version(await current_caller(token), ref)


def known_caller(token: str) -> Caller | None:
    """`cached_caller`, if it would not have to wait."""
    caller = serving_context().registry_cache.peek(find_caller, token)
    if caller and caller.expires_at:
        caller.check_current()
    return caller


def known_pair(token: str, ref: str) -> tuple[Caller, Version] | None:
    """`cached_pair`, if it would not have to wait."""
    parsed = parse_ref(ref)
    caller, version = known_caller(token), serving_context().registry_cache.peek(resolve, parsed)
    if caller is None or version is None or not caller.may_use(parsed.model):
        return None
    return caller, version


async def cached_pair(token: str, ref: str) -> tuple[Caller, Version]:
    caller = await cached_caller(token)
    return caller, await cached_version(caller, ref)


async def cached_caller(token: str) -> Caller:
    if isinstance(token, LoggedIn):
        return token.caller
    if len(token) > _MAX_TOKEN_LENGTH:
        raise Unauthenticated("this API key is unknown or revoked")
    caller = await serving_context().registry_cache.get(find_caller, token)
    caller.check_current()
    return caller


async def cached_version(caller: Caller, ref: str) -> Version:
    parsed = parse_ref(ref)
    caller.check_model(parsed.model)
    return await serving_context().registry_cache.get(resolve, parsed)

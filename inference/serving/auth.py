"""Finds the caller that an API key stands for, and the version that a reference names.

The getters' prefixes say how fresh the answer is, and what it costs. `known_` reads only this
process's registry cache, never waits, and returns None on a miss. `cached_` queries the database on
a miss, but trusts a hit, which a recent change may have outdated. `current_` first asks Redis
whether the registry has changed, so it is up to date at the price of a round trip.

`submit` can use the first two, because the queue refuses a request that was checked against an
out-of-date cache.
"""

import re

from batchline.core.errors import BatchlineError, NotFound, Unauthenticated
from batchline.core.names import NAME_PATTERN, parse_ref
from batchline.core.versions import Version
from inference.serving.context import serving_context
from registry.auth.keys import Caller, find_caller
from registry.versions.other_names import all_other_names
from registry.versions.resolve import resolve

_MAX_TOKEN_LENGTH = 200


class LoggedIn(str):
    """A token that stands for a user who is logged in to the admin, in place of an API key.

    It cannot be forged, since a header can only give a plain `str`.
    """

    caller: Caller


class AnyName(str):
    """A reference from a language route, which may name its model by an other name.

    Give `AnyName(text)` to `submit`, or to a getter here, in place of `text`. The name is then
    looked up with the version, so a change of names holds as soon as a move of an alias would.
    """


async def authenticate(token: str) -> Caller:
    """Return the key's caller, or raise. This is the cheap check before a body is read.

    A key that was just created passes, and one that was just revoked may still pass. Whatever acts
    on a request therefore goes on to `submit`, `current_caller` or `current_version`, which no
    revoked key passes.
    """
    try:
        return await cached_caller(token)
    except BatchlineError:
        if not await serving_context().registry_cache.sync():
            raise
    return await cached_caller(token)


async def current_caller(token: str) -> Caller:
    """Return the key's caller as of now, after asking Redis whether the registry has changed.

    Raise `Unauthenticated` for a key that is unknown, revoked or expired.
    """
    await serving_context().registry_cache.sync()
    return await cached_caller(token)


async def current_version(token: str, ref: str) -> Version:
    """Return the ready version that `ref` names as of now, after asking Redis for changes.

    Raise if the key is not valid, or may not use the model.
    """
    return await cached_version(await current_caller(token), ref)


def known_caller(token: str) -> Caller | None:
    """Return the key's caller if it is in the cache, and otherwise None. This never waits.

    The answer may be out of date. After None, call `cached_caller`. An expired key raises.
    """
    caller = serving_context().registry_cache.peek(find_caller, token)
    if caller and caller.expires_at:
        caller.check_current()
    return caller


def known_pair(token: str, ref: str) -> tuple[Caller, Version] | None:
    """Return the caller and the version if both are in the cache, else None. This never waits.

    The answer may be out of date. It is None too if the key may not use the model, for which
    `cached_pair` raises the error, and for an `AnyName`.
    """
    if type(ref) is AnyName:
        return None
    parsed, registry_cache = parse_ref(ref), serving_context().registry_cache
    caller = registry_cache.peek(find_caller, token)
    if caller is None:
        return None
    if caller.expires_at:
        caller.check_current()
    version = registry_cache.peek(resolve, parsed)
    if version is None or not caller.reach.may_use(parsed.model):
        return None
    return caller, version


async def cached_pair(token: str, ref: str) -> tuple[Caller, Version]:
    """Return the caller and the version, as `cached_caller` and `cached_version` do."""
    caller = await cached_caller(token)
    return caller, await cached_version(caller, ref)


async def cached_caller(token: str) -> Caller:
    """Return the key's caller from the cache, or on a miss from the database.

    The answer may be out of date. Raise `Unauthenticated` for an unknown, revoked or expired key.
    """
    if isinstance(token, LoggedIn):
        return token.caller
    if len(token) > _MAX_TOKEN_LENGTH:
        raise Unauthenticated("this API key is unknown or revoked")
    caller = await serving_context().registry_cache.get(find_caller, token)
    caller.check_current()
    return caller


async def cached_version(caller: Caller, ref: str) -> Version:
    """Return the version that `ref` names, from the cache or on a miss from the database.

    The answer may be out of date. Raise if the caller may not use the model.
    """
    if type(ref) is AnyName:
        ref = await _with_own_name(caller, ref)
    parsed = parse_ref(ref)
    caller.check_model(parsed.model)
    return await serving_context().registry_cache.get(resolve, parsed)


async def _with_own_name(caller: Caller, ref: str) -> str:
    """Return the reference with its model's own name.

    The other name of a model that the caller may not use fares as a name that nothing has.
    """
    name, at, target = ref.partition("@")
    own = (await serving_context().registry_cache.get(all_other_names)).get(name)
    if own and caller.may_use(own):
        return own + at + target
    if not re.fullmatch(NAME_PATTERN, name):
        raise NotFound(
            f"no model {name[:80]!r}; `batchline model edit NAME --add-name OTHER` gives a model "
            "an other name"
        )
    return ref

"""Tells the workers whom a channel lists, so that the schedules of those who leave it stop."""

import asyncio
from functools import partial

from perdure.fabric.internals import Origin, Store, member_key, schedules, store_members
from perdure.kernel.core.identity import Caller
from perdure.serving.channels.protocol import Channel


def label_of(channel: Channel) -> str:
    return f"{channel.name}:{channel.account}"


def origin_of(channel: Channel, chat: str, user: str) -> Origin:
    return Origin(channel=label_of(channel), member=member_key(user), group="" if chat == user else chat)


async def announce(store: Store, channel: Channel) -> None:
    await store_members(store, channel.tenant, label_of(channel), channel.users, channel.groups)
    await schedules.make_revocable(store, channel.tenant, partial(_origin_by_thread, channel))


async def keep_announcing(store: Store, channel: Channel) -> None:
    """Store the channel's lists again whenever they change, as they may while it is served."""
    announced = None
    while True:
        if (lists := (dict(channel.users), set(channel.groups))) != announced:
            await announce(store, channel)
            announced = lists
        await asyncio.sleep(store.hints.poll)


def _origin_by_thread(channel: Channel, caller: Caller, thread: str) -> Origin | None:
    """The origin of a schedule that runs as one of the channel's users, on one of its threads. Else None."""
    platform, _, user = caller.id.partition(":")
    _, ours, place = thread.partition(f"{label_of(channel)}:")
    if platform != channel.name or not ours:
        return None
    chat = next((each for each in channel.groups if place.startswith((f"{each}:", f"{each}/"))), None)
    is_private = place == user or place.startswith(f"{user}/")
    return origin_of(channel, user if is_private else chat or place, user)

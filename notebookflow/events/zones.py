"""Datetimes with a pytz or dateutil zone, as pandas makes them, moved to the standard library's zones."""

from __future__ import annotations

import datetime as dt
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

ZONES_CACHED_MAX = 1024


def is_foreign(zone: dt.tzinfo | None) -> bool:
    return type(zone).__module__.startswith(("pytz", "dateutil."))


def with_standard_zone(moment: dt.datetime) -> dt.datetime:
    """The same instant and wall time in the same zone, or `moment` itself if its zone has no equivalent."""
    zone, offset = moment.tzinfo, moment.utcoffset()
    if zone is None or offset is None or not is_foreign(zone):
        return moment
    # pytz keeps a zone's name in `zone`; dateutil keeps only the path of its file.
    file = str(getattr(zone, "_filename", "")).replace("\\", "/")
    name = getattr(zone, "zone", None) or file.rpartition("zoneinfo/")[2]
    if named := _named(name):
        for fold in (moment.fold, 1 - moment.fold):
            if (twin := moment.replace(tzinfo=named, fold=fold)).utcoffset() == offset:
                return twin
        # The libraries disagree on this date (pytz has no rules past 2037), and the instant matters most.
        return moment.replace(tzinfo=dt.timezone(offset))
    return moment if zone.utcoffset(None) is None else moment.replace(tzinfo=dt.timezone(offset))


@lru_cache(ZONES_CACHED_MAX)
def _named(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (ZoneInfoNotFoundError, ValueError):
        return None

"""Nexmark's nine queries over a simulated auction site, as one flow.

    python examples/nexmark.py

People join, open auctions and bid, all in one stream. Stages `q0` to `q8` hold the answers.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import notebookflow as nf

START = datetime(2026, 1, 1, tzinfo=UTC)
AUCTION_SECONDS_MAX = 20
STATES = ["OR", "ID", "CA", "WA", "AZ", "WY"]
CATEGORIES = range(10, 15)


@dataclass
class Person:
    person: int
    name: str
    state: str
    time: datetime


@dataclass
class Auction:
    auction: int
    seller: int
    category: int
    reserve: int
    time: datetime
    expires: datetime


@dataclass
class Bid:
    auction: int
    bidder: int
    price: int
    time: datetime


@dataclass
class Event:
    body: Person | Auction | Bid


def generate(count: int, seed: int) -> Iterator[Event]:
    """Of every 50 events, one is a person, three are auctions and the rest are bids.

    A few sellers open an auction before the news that they have joined, and a few bids come too late to count.
    """
    draw, time, people, auctions = random.Random(seed), START, 0, 0
    for index in range(count):
        time += timedelta(milliseconds=draw.randrange(40))
        if index % 50 == 0:
            yield Event(Person(people, f"Person {people}", draw.choice(STATES), time))
            people += 1
        elif index % 50 <= 3:
            seller = draw.randrange(3) if draw.random() < 0.3 else max(0, people + draw.randrange(-8, 3))
            expires = time + timedelta(seconds=draw.randint(1, AUCTION_SECONDS_MAX))
            yield Event(Auction(auctions, seller, draw.choice(CATEGORIES), 100 * draw.randrange(90), time, expires))
            auctions += 1
        else:
            auction = draw.randrange(max(0, auctions - 30), auctions)
            yield Event(Bid(auction, draw.randrange(people), 100 * draw.randint(1, 100), time))


@nf.transform
def site(event: Event) -> Person | Auction | Bid:
    """Each stage after this one receives only the types that it takes."""
    return event.body


# Query 0: every bid, unchanged.
@nf.transform
def q0(bid: Bid) -> Bid:
    return bid


# Query 1: bids in euro cents.
@nf.transform
def q1(bid: Bid) -> Bid:
    return Bid(bid.auction, bid.bidder, bid.price * 908 // 1000, bid.time)


# Query 2: the bids on some auctions.
@nf.transform
def q2(bid: Bid) -> Bid | None:
    return bid if bid.auction % 123 == 0 else None


# Query 3: who is selling in category 10 from Oregon, Idaho or California? An auction waits for its seller.
@nf.transform
def local(person: Person) -> Person | None:
    return person if person.state in ("OR", "ID", "CA") else None


@nf.transform
def in_category(auction: Auction) -> Auction | None:
    return auction if auction.category == 10 else None


@dataclass
class Listing:
    name: str
    state: str
    auction: int


@nf.join(catalog=local, key="seller", catalog_key="person", how="wait")
def q3(auction: Auction, seller: Person) -> Listing:
    return Listing(seller.name, seller.state, auction.auction)


# Queries 4 and 6 start from each auction's winning bid.
@nf.transform
def auctions(auction: Auction) -> Auction:
    return auction


@dataclass
class Offer:
    auction: int
    seller: int
    category: int
    price: int
    expires: datetime


@nf.join(catalog=auctions, on="auction")
def offers(bid: Bid, auction: Auction) -> Offer | None:
    if bid.time >= auction.expires or bid.price < auction.reserve:
        return None
    return Offer(auction.auction, auction.seller, auction.category, bid.price, auction.expires)


# No auction runs longer than this lateness, so a window closes only once its auctions are over.
closing = nf.tumbling("1s", time="expires", lateness=timedelta(seconds=AUCTION_SECONDS_MAX))
sales = nf.top_n("sales", Offer, 1, by="price", per="auction", window=closing)
Sale = sales.emits

# Query 4: the mean winning bid in each category.
q4 = nf.aggregate("q4", Sale, key="category", emit=nf.always, mean_price=("price", "mean"))

# Query 5: the auctions with the most bids in the last ten seconds, every two seconds.
recent = nf.sliding("10s", "2s", time="time", lateness="0s")
bid_counts = nf.aggregate("bid_counts", Bid, key="auction", window=recent, bids=("price", "count"))
each_step = nf.tumbling("2s", time="window_start", lateness="0s")
q5 = nf.top_n("q5", bid_counts.emits, 1, by="bids", keep="all", window=each_step)


# Query 6: the mean of each seller's last ten sales.
@dataclass
class SellerMean:
    seller: int
    mean_price: float


def seller_mean(seller: int, last: list[tuple[datetime, int, int]]) -> SellerMean:
    return SellerMean(seller, sum(price for _, _, price in last) / len(last))


@nf.stateful(key="seller", initial=[], output=seller_mean, emit=nf.always)
def q6(last: list[tuple[datetime, int, int]], sale: Sale) -> list[tuple[datetime, int, int]]:
    return sorted([*last, (sale.expires, sale.auction, sale.price)])[-10:]


# Query 7: the highest bids of every ten seconds.
ten_seconds = nf.tumbling("10s", time="time", lateness="0s")
q7 = nf.top_n("q7", Bid, 1, by="price", keep="all", window=ten_seconds)


# Query 8: people who join and open an auction within the same ten seconds.
@dataclass
class Activity:
    name: str | None = None
    auctions: int = 0


@dataclass
class NewSeller:
    person: int
    name: str
    auctions: int
    window_start: datetime


def whose(event: Person | Auction) -> int:
    return event.person if isinstance(event, Person) else event.seller


def new_seller(person: int, seen: Activity, window: nf.Window) -> NewSeller | None:
    return NewSeller(person, seen.name, seen.auctions, window.start) if seen.name and seen.auctions else None


@nf.stateful(key=whose, window=ten_seconds, initial=Activity(), output=new_seller)
def q8(seen: Activity, event: Person | Auction) -> None:
    if isinstance(event, Person):
        seen.name = event.name
    else:
        seen.auctions += 1


def nexmark(count: int = 100_000, seed: int = 1) -> nf.Flow:
    events = nf.source("events", Event, partial(generate, count, seed))
    return nf.Flow(
        "nexmark",
        events >> site >> [q0, q1, q2, local, auctions, q7, q8],
        site >> in_category >> q3,
        site >> offers >> sales >> [q4, q6],
        site >> bid_counts >> q5,
    )


if __name__ == "__main__":
    archive = nexmark().run()
    for query in range(9):
        print(f"\nQuery {query}\n{archive.frame(f'q{query}').tail(3)}")

import random
from decimal import Decimal

import pytest
from pydantic import BaseModel

import notebookflow as nf


class Shop(BaseModel):
    shop: int | None
    city: str
    rent: Decimal
    staff: list[int]


class Sale(BaseModel, extra="allow"):
    shop: int | None
    units: int = 1


class Refund(Sale):
    reason: str


def story(tmp_path, stage, size):
    rng = random.Random(1)

    def mixed():
        for n in range(40):
            shop = rng.choice([1, 2, 3, None, 2**70])
            if rng.random() < 0.2:
                yield "shops", Shop(shop=shop, city=f"c{n}", rent=Decimal("1.10"), staff=[n, 2**65][: n % 3])
            else:
                yield "sales", Sale(shop=rng.choice([shop, shop, 9]), units=n, **{"tag": n} if n % 2 else {})

    sales = nf.source("sales", Sale, nf.inbox())
    with nf.Flow("f", sales >> stage, journals=tmp_path, on_error="record").start() as run:
        for source, event in mixed():
            run.send(source, event)
        rows = [row for _ in range(40 // size) for row in run.step(size)["located"]]
        state, archive = run.state("located"), run.finish()
    tables = archive.frame("located", envelope=True)[["_origin", "_parent"]], archive.dropped(), archive.summary()
    trace = archive.trace("located", len(rows) - 1)[["stage", "seq"]]
    return list(map(repr, rows)), state, [each.to_csv() for each in (*tables, trace)], len(archive.errors())


@pytest.mark.parametrize("how", ["inner", "left", "strict", "wait"])
@pytest.mark.parametrize("on", ["shop", lambda event: 6 // (event.shop or 0)])
def test_equals_a_join_written_by_hand_however_it_is_batched(tmp_path, how, on):
    shops = nf.source("shops", Shop, nf.inbox())
    merge = nf.merge("located", Sale, catalog=shops, on=on, how=how, columns=["city", "rent", "staff"])

    @nf.join(catalog=shops, on=on, how=how, emits=merge.emits)
    def located(sale: Sale, shop: Shop | None):
        return merge.emits(**dict(sale), **{name: shop and getattr(shop, name) for name in merge.columns})

    expected = story(tmp_path, located, 40)
    for size in (1, 40):
        assert story(tmp_path, merge, size) == expected


SHOPS = nf.source("shops", Shop, [Shop(shop=1, city=city, rent=1, staff=[]) for city in "xy"])


def test_duplicates_and_misses_are_counted_and_columns_renamed(tmp_path):
    merge = nf.merge("located", Sale, catalog=SHOPS, on="shop", columns={"city": "town"})
    refunds = nf.source("refunds", Refund, [Refund(shop=shop, reason="") for shop in (1, 2)])
    archive = nf.Flow("f", refunds >> merge, journals=tmp_path).run()
    assert archive.frame("located")[["shop", "units", "town"]].values.tolist() == [[1, 1, "y"]]
    assert sorted(archive.dropped()["reason"]) == ["duplicate", "unmatched"]
    assert archive.manifest["stages"]["located"]["kind"] == "join"


@pytest.mark.parametrize("keys", [[1, 2, 3], [1, 1, 2, 3, 2]])
@pytest.mark.parametrize("how", ["inner", "left"])
def test_a_catalog_that_stands_still_matches_alike_in_every_batch(tmp_path, keys, how):
    shops = nf.source("shops", Shop, [Shop(shop=key, city=f"c{n}", rent=1, staff=[]) for n, key in enumerate(keys)])
    sales = nf.source("sales", Sale, [Sale(shop=n % 4) for n in range(20)])
    with nf.Flow(
        "f", sales >> nf.merge("m", Sale, catalog=shops, on="shop", how=how), journals=tmp_path
    ).start() as run:
        cities = [row.city for _ in range(9) for row in run.step(3)["m"]]
    latest = {key: f"c{n}" for n, key in enumerate(keys)}
    assert cities == [latest.get(n % 4) for n in range(20) if n % 4 or how == "left"]


def test_left_makes_the_copied_fields_optional():
    fields = nf.merge("located", Sale, catalog=SHOPS, on="shop", how="left").emits.model_fields
    assert list(fields) == ["shop", "units", "city", "rent", "staff"]
    assert (fields["units"].annotation, fields["city"].annotation) == (int, str | None)


@pytest.mark.parametrize(
    ("columns", "message"), [(["town"], "copies 'town', but Shop has no"), (["shop"], "two fields named 'shop'")]
)
def test_mistakes_are_named(columns, message):
    with pytest.raises(nf.WiringError, match=message):
        nf.merge("located", Sale, catalog=SHOPS, on="shop", columns=columns)

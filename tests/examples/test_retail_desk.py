import sys
from collections import Counter

import pytest

from handrail.evals.scripted_model import call
from support.corpus import goal_of, load, number_in, play_all, report
from support.shop import outcomes

RETURN = call("return_items", order_id="1001", item_ids=["kettle", "mug"])
MAIL = call("mail_customer", order_id="1001", text="We have refunded you.")
CANCEL = call("cancel_order", order_id="1003", reason="no longer needed")


@pytest.fixture
def desk(example):
    return example("retail_desk")[1]


def query(sql, *values, tenant="default"):
    with sys.modules["shop_db"].transaction(tenant) as db:
        return [tuple(row) for row in db.execute(sql, values)]


async def test_a_return_is_shown_paid_after_approval_and_paid_once_across_runs(desk):
    look = [call("find_orders", email="Asha@example.com"), call("get_order", order_id="1001")]
    async with desk([look, [RETURN, MAIL], "Done."]) as stack:
        run = await stack.start()
        refund, mail = (await stack.request(run)).changes
        assert "+refund_cents: 4750" in refund.preview
        assert mail.preview == "=== mail to asha@example.com\n+We have refunded you."
        assert query("SELECT * FROM refunds") == query("SELECT * FROM outbox") == []

        receipt = await stack.finish(run, approve=True)
        assert '"id": "1002", "status": "pending"' in receipt.calls[0].result
        again = await stack.finish(await stack.start(), approve=False)
        assert outcomes(again)[2:] == [("return_items", "duplicate"), ("mail_customer", "rejected")]
    assert query("SELECT order_id, cents FROM refunds") == [("1001", 4750)]
    assert query("SELECT email FROM outbox") == [("asha@example.com",)]


async def test_nobody_is_asked_about_what_the_shop_forbids_and_undo_restores_an_address(desk):
    too_many = call("return_items", order_id="1001", item_ids=["kettle", "kettle"])
    move = call("change_address", order_id="1002", address="1 High Street, York")
    address = "SELECT address FROM orders WHERE id = '1002'"
    async with desk([[too_many, MAIL], move, CANCEL]) as stack:
        run = await stack.start()
        assert [change.tool for change in (await stack.request(run)).changes] == ["cancel_order"]
        assert query(address) == [("1 High Street, York",)]
        await stack.client.cancel(run.id, undo=True)
        await stack.until(run, lambda now: now.ended)
        receipt = await stack.client.receipt(run.id)
    assert outcomes(receipt)[:2] == [
        ("return_items", "not_performed"),
        ("mail_customer", "skipped"),
    ]
    assert query(address) == [("4 Mill Lane, Leeds",)]


async def test_a_refund_whose_reply_is_lost_is_found_in_the_sandbox_shop(desk, monkeypatch):
    settle = sys.modules["retail_desk"].settle

    def cut_off(*arguments):
        settle(*arguments)
        raise ConnectionResetError

    monkeypatch.setattr("retail_desk.settle", cut_off)
    async with desk([CANCEL, "Done."]) as stack:
        receipt = await stack.finish(await stack.start(autonomy="sandbox"), approve=True)
    assert outcomes(receipt) == [("cancel_order", "ok")]
    assert "reconciled" in [event.kind for event in receipt.events]
    assert query("SELECT cents FROM refunds", tenant="training") == [(18900,)]
    assert query("SELECT cents FROM refunds") == []


def cents(price):
    return round(price * 100)


def stock_from(data):
    with sys.modules["shop_db"].transaction("default") as db:
        for id, user in data["users"].items():
            name = " ".join(user["name"].values())
            db.execute("INSERT INTO customers VALUES (?, ?, ?)", (id, name, user["email"]))
        for id, order in data["orders"].items():
            row = (id, order["user_id"], order["status"], ", ".join(order["address"].values()))
            db.execute("INSERT INTO orders VALUES (?, ?, ?, ?)", row)
            items = [(id, i["item_id"], i["name"], cents(i["price"])) for i in order["items"]]
            db.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", items)


@pytest.mark.corpus
@pytest.mark.timeout(900)
async def test_the_returns_and_cancellations_of_tau2_retail_pay_each_order_once(desk, capsys):
    data = load("tau2-retail/db.json")
    stock_from(data)
    actions = [
        action["arguments"]
        for task in load("tau2-retail/tasks.json")
        for action in task["evaluation_criteria"]["actions"]
        if action["name"] in ("cancel_pending_order", "return_delivered_order_items")
    ]

    def script(request):
        given = actions[number_in(request.goal)]
        if request.step:
            return "Done."
        if "reason" in given:
            return call("cancel_order", **given)
        return call("return_items", order_id=given["order_id"], item_ids=given["item_ids"])

    async def play(number):
        run = await stack.start(goal_of(number, "Do as the customer asks."))
        return (await stack.finish(run, approve=True)).calls[0]

    # The tasks each assume a fresh shop. Here they share one, so some compete for an order.
    async with desk(script) as stack:
        calls = await play_all(play, len(actions), at_once=4)

    def owed(arguments):
        order = data["orders"][arguments["order_id"]]
        if "reason" in arguments:
            return cents(order["payment_history"][0]["amount"])
        price = {item["item_id"]: cents(item["price"]) for item in order["items"]}
        return sum(price[item] for item in arguments["item_ids"])

    paid = [(c.arguments["order_id"], owed(c.arguments)) for c in calls if c.outcome == "ok"]
    report(capsys, "tau2-retail", Counter(c.outcome for c in calls) | Counter(actions=len(calls)))
    assert sorted(query("SELECT order_id, cents FROM refunds")) == sorted(paid)
    assert sorted(order for order, _ in paid) == sorted({each["order_id"] for each in actions})

from handrail import Approval
from handrail.evals.scripted_model import call
from handrail.evidence.signing import decision_keys
from support.shop import Shop


async def test_python_has_the_verbs_for_afterwards_too(handrail_stack, tmp_path, temporal_root):
    (batch := tmp_path / "orders.csv").write_text("order\n7\n")
    shop = Shop(approval=Approval(quorum=2, verified=True))
    async with handrail_stack(shop.agent(), [call("refund", order=7), "Done."]) as stack:
        client = stack.client
        (run,) = await client.run_batch("desk", batch, template="Refund {order}")
        assert (await stack.finish(run, approve=True)).run.goal == "Refund 7"
        assert (await client.why(run.id)).run_id == run.id

        await client.bundle(run.id, tmp_path / "run.bundle")
        checked = await client.verify(
            tmp_path / "run.bundle", public_key=decision_keys(stack.config)[0]
        )
        assert checked.status == "intact"

        await client.export([run.id], tmp_path / "cases")
        report = await client.eval(
            tmp_path / "cases", recorded_model=True, server_root=temporal_root
        )
        assert report.passed
        assert (await client.doctor()).grants

        await client.prune(await client.plan_pruning(run=run.id))
        assert await client.ls() == []

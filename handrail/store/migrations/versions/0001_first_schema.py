"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("hash", TEXT, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "hash"),
    )
    op.create_table(
        "effects",
        sa.Column("key", TEXT, nullable=False),
        sa.Column("retired", sa.Integer(), nullable=False),
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("call", TEXT, nullable=False),
        sa.Column("owner", TEXT, nullable=False),
        sa.Column("tool", TEXT, nullable=False),
        sa.Column("arguments", TEXT, nullable=False),
        sa.Column("approval", TEXT, nullable=True),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("entered_at", sa.Double(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("result", TEXT, nullable=False),
        sa.Column("resolved_by", TEXT, nullable=True),
        sa.Column("late", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("key", "retired"),
    )
    op.create_index("effects_by_run", "effects", ["run_id"], unique=False)
    op.create_index("effects_by_state", "effects", ["state"], unique=False)
    op.create_table(
        "events",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("hash", TEXT, nullable=False),
        sa.Column("parent", TEXT, nullable=False),
        sa.Column("v", sa.Integer(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("salt", TEXT, nullable=False),
        sa.Column("body", TEXT, nullable=False),
        sa.Column("command", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("run_id", "seq", "hash"),
    )
    op.create_table(
        "executions",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("id", TEXT, nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("history", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", "id"),
    )
    op.create_table(
        "journals",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("head", TEXT, nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("tip", TEXT, nullable=False),
        sa.Column("execution", TEXT, nullable=True),
        sa.Column("activity", TEXT, nullable=True),
        sa.Column("fence", sa.Double(), nullable=False),
        sa.Column("reset", TEXT, nullable=True),
        sa.Column("cancel", TEXT, nullable=True),
        sa.Column("signalled_at", sa.Integer(), nullable=True),
        sa.Column("live", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("run_id"),
    )
    op.create_table(
        "notices",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("body", TEXT, nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=True),
        sa.Column("error", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("notices_by_due", "notices", ["due_at"], unique=False)
    op.create_table(
        "pools",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("nanos", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "reservations",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("pool", TEXT, nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("nanos", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "pool"),
    )
    op.create_table(
        "runs",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("agent", TEXT, nullable=False),
        sa.Column("goal", TEXT, nullable=False),
        sa.Column("status", TEXT, nullable=False),
        sa.Column("status_text", TEXT, nullable=False),
        sa.Column("waiting_for", TEXT, nullable=True),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost", TEXT, nullable=False),
        sa.Column("last_error", TEXT, nullable=True),
        sa.Column("details", TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("parent", TEXT, nullable=True),
        sa.Column("idempotency_key", TEXT, nullable=True),
        sa.Column("request_digest", TEXT, nullable=True),
        sa.Column("launch", TEXT, nullable=True),
        sa.Column("has_slot", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("runs_by_age", "runs", ["created_at", "id"], unique=False)
    op.create_index("runs_by_tenant", "runs", ["tenant", "created_at", "id"], unique=False)
    op.create_index(
        "runs_by_tenant_and_status", "runs", ["tenant", "status", "created_at", "id"], unique=False
    )
    op.create_index("runs_by_key", "runs", ["tenant", "idempotency_key"], unique=True)
    op.create_index("runs_by_parent", "runs", ["parent"], unique=False)
    op.create_index("runs_by_status", "runs", ["status", "created_at", "id"], unique=False)
    op.create_table(
        "spent_passes",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )

"""The search attributes that make runs findable in the Temporal UI, with no worker up."""

from typing import Any

from temporalio.common import SearchAttributeKey

AGENT = SearchAttributeKey.for_keyword("HandrailAgent")
TENANT = SearchAttributeKey.for_keyword("HandrailTenant")
STATUS = SearchAttributeKey.for_keyword("HandrailStatus")
STATUS_TEXT = SearchAttributeKey.for_keyword("HandrailStatusText")
POLL_AFTER_MS = SearchAttributeKey.for_int("HandrailPollAfterMs")

ALL: tuple[SearchAttributeKey[Any], ...] = (AGENT, TENANT, STATUS, STATUS_TEXT, POLL_AFTER_MS)

"""The backend contract as tests, with a module for each Protocol."""

from perdure.testing.conformance.batches import BatchChecks
from perdure.testing.conformance.blobs import BlobStoreChecks
from perdure.testing.conformance.bulk import BulkChecks
from perdure.testing.conformance.catalog import CatalogChecks
from perdure.testing.conformance.commits import CommitChecks
from perdure.testing.conformance.dead_letters import DeadLetterChecks
from perdure.testing.conformance.erasure import ErasureChecks
from perdure.testing.conformance.follows import FollowGraphChecks
from perdure.testing.conformance.graph import GraphStoreChecks
from perdure.testing.conformance.history import HistoryChecks
from perdure.testing.conformance.inbox import InboxChecks
from perdure.testing.conformance.leases import LeaseChecks
from perdure.testing.conformance.log import LogChecks
from perdure.testing.conformance.meter import MeterChecks
from perdure.testing.conformance.monitoring import MonitoringChecks
from perdure.testing.conformance.names import NameChecks
from perdure.testing.conformance.presence import PresenceChecks
from perdure.testing.conformance.races import RaceChecks
from perdure.testing.conformance.register import RegisterChecks
from perdure.testing.conformance.requests import RequestBookChecks
from perdure.testing.conformance.routing import RoutingChecks
from perdure.testing.conformance.scheduler import SchedulerChecks
from perdure.testing.conformance.sealing import SealingChecks
from perdure.testing.conformance.search import SearchChecks
from perdure.testing.conformance.supervisor import SupervisorChecks
from perdure.testing.conformance.tasks import TaskStoreChecks
from perdure.testing.conformance.threads import ThreadChecks
from perdure.testing.conformance.trees import TreeChecks
from perdure.testing.conformance.upkeep import UpkeepChecks


class BackendConformance(
    LogChecks,
    InboxChecks,
    HistoryChecks,
    SupervisorChecks,
    RequestBookChecks,
    BlobStoreChecks,
    SchedulerChecks,
    LeaseChecks,
    PresenceChecks,
    RoutingChecks,
    CommitChecks,
    ThreadChecks,
    BatchChecks,
    NameChecks,
    RaceChecks,
    UpkeepChecks,
    ErasureChecks,
    FollowGraphChecks,
    RegisterChecks,
    GraphStoreChecks,
    TaskStoreChecks,
    SearchChecks,
    MeterChecks,
    MonitoringChecks,
    TreeChecks,
    DeadLetterChecks,
    BulkChecks,
    CatalogChecks,
    SealingChecks,
):
    """Subclass this in pytest, with a fixture `backend` that gives an open and empty `Backend`.

    The tests are coroutines, so run them with pytest-asyncio and `asyncio_mode = "auto"`.

        class TestMyBackend(BackendConformance):
            @pytest.fixture
            async def backend(self):
                async with MyBackend(...) as backend:
                    yield backend
    """

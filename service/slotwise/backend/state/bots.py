"""The bots that the leader has in memory."""

from collections.abc import Mapping

from slotwise.backend.model.records import Bot, Poll
from slotwise.backend.state.deadlines import Deadlines
from slotwise.backend.state.journal import Journal


class BotTable(dict[str, Bot]):
    """The bots that are listed, with or without a session, by name."""

    def __init__(self, loaded: Mapping[str, Bot], journal: Journal) -> None:
        super().__init__(loaded)
        self.deadlines: Deadlines[Bot] = Deadlines()
        """When each bot's timeouts are next looked at, on the awake clock."""
        self.drain_deadlines: Deadlines[Bot] = Deadlines()
        self.changed: dict[Bot, None] = {}
        """The bots whose host may differ from what the scheduler was last told."""
        self.load_due_ms = 0
        """When the scheduler may next be told of the hosts' load, on the awake clock."""
        self._journal = journal
        for bot in loaded.values():
            bot.on_change = self._note_change

    def add(self, bot: Bot) -> None:
        self[bot.name] = bot
        bot.on_change = self._note_change
        bot.note_change()

    def _note_change(self, bot: Bot) -> None:
        self._journal.changes.bots[bot.name] = bot
        self.changed[bot] = None

    def forget(self, bot: Bot) -> None:
        del self[bot.name]
        bot.on_change = None
        self._journal.changes.bots[bot.name] = None

    def mark_changed(self, bot: Bot) -> None:
        self.changed[bot] = None

    def mark_name_changed(self, name: str) -> None:
        if name in self:
            self.mark_changed(self[name])

    def take_changed(self) -> dict[Bot, None]:
        taken, self.changed = self.changed, {}
        return taken


class Regrouping:
    """A new leader's wait for the bots that had a session under the last one."""

    def __init__(self) -> None:
        self.absent: set[Bot] = set()
        """The bots that scheduling waits for, since without them it would evict needlessly."""
        self.until_ms = 0
        """When scheduling stops waiting, on the awake clock."""
        self.unheard: set[Bot] = set()
        """The bots that have yet to find this leader, however long that takes."""

    def begin(self, bots: BotTable, until_ms: int) -> None:
        self.absent = {bot for bot in bots.values() if bot.session}
        self.unheard = self.absent.copy()
        self.until_ms = until_ms

    def is_over(self, awake_ms: int) -> bool:
        if awake_ms >= self.until_ms:
            self.absent.clear()
        return not self.absent


class DueAnswers:
    """The polls that are answered once this tick has been committed."""

    def __init__(self) -> None:
        self.bots: dict[Bot, None] = {}
        """The bots whose open poll is answered."""
        self.replaced: list[tuple[Bot, Poll]] = []
        """The polls that a newer poll, or the end of the session, has closed."""

    def add(self, bot: Bot) -> None:
        self.bots[bot] = None

    def add_replaced(self, bot: Bot, poll: Poll) -> None:
        self.replaced.append((bot, poll))

    def clear(self) -> None:
        self.bots.clear()
        self.replaced.clear()

class Turn:
    def wait(self) -> None:
        """Blocks one thread until this turn has been given."""

def give(turns: list[Turn], may_spin: bool, /) -> None:
    """Wakes the threads that wait for these one after another, and returns behind the last."""

"""What strict mode raises."""


class StrictModeError(RuntimeError):
    def __str__(self) -> str:
        return f"Strict mode: {super().__str__()}"

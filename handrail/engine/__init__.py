"""The pure core. A run is a list of events, its state is a fold over them, and what happens next
is a function of that state. Nothing here does I/O or reads a clock."""

"""Programs import this before they compile. The compiler is registered with the device already."""

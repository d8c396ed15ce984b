"""An audit runs and checks every config of a launch, and times none. This package also reports what audits find."""

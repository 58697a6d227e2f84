"""Running a model's code in a sandbox: the `unit_tests` reward, and the `run_python` tool."""

"""What runs inside the sandbox. It sees only this folder of the package, so its imports are relative."""

"""What we rely on in accelerate: the attributes that its wrappers leave on a module."""

HOOK = "_hf_hook"
HOOKED_FORWARD = "_old_forward"  # what the hook's wrapper calls
SAVED_FORWARDS = (HOOKED_FORWARD, "_original_forward")  # the second is kept by its autocast wrapper

"""The SGLang plugin: a back end for quantised layers, and hooks on single kernels.

SGLang loads this module whenever narrowgemm is installed, so the rest waits until it is wanted.
"""

from typing import Any

from narrowgemm.integrations import _environment


def _install() -> None:
    from narrowgemm.integrations._sglang._plugin import install

    install()


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    if _environment.is_active():
        _install()


def attach(hook_registry: Any) -> None:
    """Register just before SGLang applies its hooks, even if it finds no entry point of ours."""
    registry = hook_registry.HookRegistry
    apply_hooks = registry.apply_hooks.__func__

    def register_and_apply(cls: type) -> None:
        try:
            _install()
        except Exception:  # As SGLang treats a plugin that raises.
            hook_registry.logger.exception("narrowgemm could not register its hooks")
        apply_hooks(cls)

    registry.apply_hooks = classmethod(register_and_apply)

"""The vLLM back end.

vLLM builds and loads a model as it always does. Where it would then repack each layer's weights
for its own kernels, the layers that we serve get a quantisation method of ours.
"""

import functools
from typing import Any

from narrowgemm.integrations import _environment


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    if _environment.is_active():
        # vLLM loads this module whenever narrowgemm is installed, so the rest waits until here.
        from narrowgemm.integrations.vllm._plugin import install

        install()


def attach(plugins: Any) -> None:
    """Register whenever vLLM loads its plugins, even if it finds no entry point of ours."""
    load_general_plugins = plugins.load_general_plugins

    @functools.wraps(load_general_plugins)
    def load_and_register() -> None:
        load_general_plugins()
        register()

    plugins.load_general_plugins = load_and_register

"""Lets any Hydra program find nemo-fim's groups. Hydra imports this at every start, so it stays light."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class NemoFIMSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="nemo-fim", path="pkg://nemo_fim.conf")

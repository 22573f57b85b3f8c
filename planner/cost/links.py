"""What an exchange costs among the ranks of a job, of a replica group, or that hold one shard."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.spec.profiles import Profile


class Replication(NamedTuple):
    """A job's replica groups, and its ranks a host."""

    groups: int
    host_size: int


@dataclass(frozen=True, slots=True)
class Links:
    """The links among `ranks` ranks that exchange together, of which `local` share each host.

    Attributes:
        host_size: All the ranks of a host. The others make the same exchange at the same time.
    """

    profile: Profile
    ranks: int
    local: int
    host_size: int

    @property
    def remote(self) -> int:
        """The peers on other hosts."""
        return self.ranks - self.local

    @property
    def latency_s(self) -> float:
        """The time of an exchange of nearly no bytes."""
        profile, peers = self.profile, self.ranks - 1
        own_s = profile.exchange_s + peers * profile.peer_s + profile.network_s * bool(self.remote)
        return own_s * bool(peers)

    @property
    def peers_byte_s(self) -> float:
        """What it costs a rank to send a byte to each peer, or to receive one from each."""
        profile = self.profile
        # CPU ranks share memory only if all of them can.
        uses_sockets = self.remote and profile.compute_device == "cpu"
        local_s = profile.network_byte_s if uses_sockets else profile.port_byte_s
        return (self.local - 1) * local_s + self.remote * profile.network_byte_s

    @property
    def byte_s(self) -> float:
        """The same for one peer, picked at random."""
        return self.peers_byte_s / max(self.ranks - 1, 1)

    @property
    def host_byte_s(self) -> float:
        """What a byte costs a host's link, with those of the exchanges beside this one."""
        return self.profile.link_byte_s * self.host_size / self.local

//! How the members' hosts and the switch are configured, as `ip` commands.

use std::net::IpAddr;

use crate::nics::{End, Link};

const ACTIVE_BACKUP: &str = "mode active-backup miimon 100";
const LACP: &str = "mode 802.3ad miimon 100 lacp_rate fast xmit_hash_policy layer3+4";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Plain,
    ActiveBackup,
    Lacp,
    Vlan,
    /// A VLAN on an LACP bond.
    VlanOnBond,
    Bridge,
    Vrf,
    /// A /32 on a dummy device, behind two ECMP uplinks.
    Routed,
}

impl Topology {
    pub const ALL: [Self; 8] = [
        Self::Plain,
        Self::ActiveBackup,
        Self::Lacp,
        Self::Vlan,
        Self::VlanOnBond,
        Self::Bridge,
        Self::Vrf,
        Self::Routed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::ActiveBackup => "active_backup",
            Self::Lacp => "lacp",
            Self::Vlan => "vlan",
            Self::VlanOnBond => "vlan_on_bond",
            Self::Bridge => "bridge",
            Self::Vrf => "vrf",
            Self::Routed => "routed",
        }
    }

    /// Whether each host uses both of its links.
    pub fn is_redundant(self) -> bool {
        matches!(self, Self::ActiveBackup | Self::Lacp | Self::VlanOnBond | Self::Routed)
    }

    pub fn uses_lacp(self) -> bool {
        matches!(self, Self::Lacp | Self::VlanOnBond)
    }

    pub fn list_links(self, member: usize) -> impl Iterator<Item = Link> {
        Link::list_for_member(member).filter(move |link| link.index == 0 || self.is_redundant())
    }

    /// The interfaces on which the program is expected under tc.
    pub fn tc_interfaces(self) -> &'static [&'static str] {
        match self {
            Self::Plain | Self::Vrf => &["nic0"],
            Self::ActiveBackup | Self::Lacp => &["bond0"],
            Self::Vlan => &["nic0.100"],
            Self::VlanOnBond => &["bond0.100"],
            Self::Bridge => &["br0"],
            Self::Routed => &["nic0", "nic1"],
        }
    }

    /// The interfaces on which the program is expected under XDP.
    pub fn xdp_interfaces(self) -> &'static [&'static str] {
        match self {
            Self::Plain | Self::Vlan | Self::Bridge | Self::Vrf => &["nic0"],
            Self::ActiveBackup | Self::Lacp | Self::VlanOnBond => &["bond0"],
            Self::Routed => &["nic0", "nic1"],
        }
    }

    /// Configures the host of `member`, whose NICs are down.
    pub fn build_host_script(self, member: usize, address: IpAddr, mtu: u32) -> String {
        let nics = ["nic0", "nic1"].map(String::from);
        let mut script = match self {
            Self::Plain | Self::Routed => vec![],
            Self::ActiveBackup => create_bond("bond0", ACTIVE_BACKUP, &nics, mtu),
            Self::Lacp => create_bond("bond0", LACP, &nics, mtu),
            Self::Vlan => vec!["link set nic0 up".into(), create_vlan("nic0")],
            Self::VlanOnBond => {
                [create_bond("bond0", LACP, &nics, mtu), vec![create_vlan("bond0")]].concat()
            }
            Self::Bridge => {
                vec!["link add br0 up type bridge".into(), "link set nic0 master br0".into()]
            }
            Self::Vrf => vec![
                "link add blue up type vrf table 10".into(),
                "link set nic0 master blue".into(),
            ],
        };
        for link in self.list_links(member) {
            script.push(format!("link set {} up", link.interface_name(End::Host)));
        }
        if self == Self::Routed {
            script.push("link add dummy0 up type dummy".into());
            script.push(format!("address add {address}/32 dev dummy0"));
            script.extend(create_ecmp_route(member, End::Host, "default"));
        } else {
            script.push(format!("address add {address}/16 dev {}", self.tc_interfaces()[0]));
        }
        script.join("\n")
    }

    /// Configures the switch, whose ports are down. It gets `address`, from which the tests send
    /// their own pings. Under [`Self::Routed`] it is a router.
    pub fn build_switch_script(self, address: IpAddr, members: &[IpAddr], mtu: u32) -> String {
        let mut script = vec!["link add switch up type bridge mcast_snooping 0".to_owned()];
        for (member, member_address) in members.iter().enumerate() {
            let ports = Vec::from_iter(
                self.list_links(member).map(|link| link.interface_name(End::Switch)),
            );
            match self {
                Self::Lacp | Self::VlanOnBond => {
                    script.extend(create_bond(&format!("lag{member}"), LACP, &ports, mtu));
                    script.push(format!("link set lag{member} master switch"));
                }
                Self::Routed => {
                    script.extend(ports.iter().map(|port| format!("link set {port} up")));
                    script.extend(create_ecmp_route(
                        member,
                        End::Switch,
                        &member_address.to_string(),
                    ));
                }
                _ => script
                    .extend(ports.iter().map(|port| format!("link set {port} up master switch"))),
            }
        }
        script.extend(match self {
            Self::Vlan | Self::VlanOnBond => {
                vec![create_vlan("switch"), format!("address add {address}/16 dev switch.100")]
            }
            Self::Routed => vec![format!("address add {address}/32 dev lo")],
            _ => vec![format!("address add {address}/16 dev switch")],
        });
        script.join("\n")
    }

    /// Files under /proc/sys/net, and their values, for the hosts and the switch.
    pub fn sysctls(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Routed => &[
                ("ipv4/ip_forward", "1"),
                ("ipv4/fib_multipath_hash_policy", "1"),
                // In place of a routing daemon, which would withdraw the route.
                ("ipv4/conf/all/ignore_routes_with_linkdown", "1"),
            ],
            _ => &[],
        }
    }
}

fn create_bond(name: &str, options: &str, slaves: &[String], mtu: u32) -> Vec<String> {
    let mut script = vec![format!("link add {name} mtu {mtu} type bond {options}")];
    script.extend(slaves.iter().map(|slave| format!("link set {slave} master {name}")));
    script.push(format!("link set {name} up"));
    script
}

fn create_vlan(parent: &str) -> String {
    format!("link add {parent}.100 link {parent} up type vlan id 100")
}

/// Gives `end` of each link of `member` an address in a /31, and routes `destination` over all.
fn create_ecmp_route(member: usize, end: End, destination: &str) -> Vec<String> {
    let mut script = Vec::new();
    let mut route = format!("route add {destination}");
    for link in Link::list_for_member(member) {
        let local_octet = 2 * link.index + end as usize;
        let (subnet, interface) = (format!("198.19.{member}"), link.interface_name(end));
        script.push(format!("address add {subnet}.{local_octet}/31 dev {interface}"));
        route += &format!(" nexthop via {subnet}.{} dev {interface}", local_octet ^ 1);
    }
    script.push(route);
    script
}

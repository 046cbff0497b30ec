//! The guest's emulated NICs. Each NIC of a member's host is wired to one port of the switch
//! through a qemu hub with no other port, so no frame can leave the guest.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

pub const MEMBER_COUNT: usize = 3;
pub const LINKS_PER_HOST: usize = 2;
/// boot.sh connects this serial port to the monitor of the guest's own qemu.
const QEMU_MONITOR: &str = "/dev/ttyS1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    VirtioNet,
    E1000e,
    Vmxnet3,
}

impl Driver {
    pub fn module_name(self) -> &'static str {
        match self {
            Self::VirtioNet => "virtio_net",
            Self::E1000e => "e1000e",
            Self::Vmxnet3 => "vmxnet3",
        }
    }

    fn module_parameter(self) -> Option<String> {
        // MSI for each NIC. With MSI-X, the driver missed carrier losses under qemu 7.2.
        let interrupt_modes = ["1"; MEMBER_COUNT * LINKS_PER_HOST].join(",");
        (self == Self::E1000e).then(|| format!("IntMode={interrupt_modes}"))
    }

    fn qemu_device(self) -> &'static str {
        match self {
            // LACP aggregates only links that report their speed and duplex.
            Self::VirtioNet => "virtio-net-pci,speed=1000,duplex=full",
            Self::E1000e => "e1000e",
            Self::Vmxnet3 => "vmxnet3",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum End {
    Host,
    Switch,
}

/// Connects NIC number `index` of the host of `member` to the switch.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub member: usize,
    pub index: usize,
}

impl Link {
    pub fn list_all() -> impl Iterator<Item = Self> {
        (0..MEMBER_COUNT).flat_map(Self::list_for_member)
    }

    pub fn list_for_member(member: usize) -> impl Iterator<Item = Self> {
        (0..LINKS_PER_HOST).map(move |index| Self { member, index })
    }

    /// The interface's name once it is in its namespace.
    pub fn interface_name(self, end: End) -> String {
        match end {
            End::Host => format!("nic{}", self.index),
            End::Switch => format!("port{}-{}", self.member, self.index),
        }
    }

    /// The name that the kernel gave the interface when its driver was loaded.
    pub fn find_initial_name(self, end: End) -> Result<String> {
        let mac_address = self.mac_address(end);
        for entry in fs::read_dir("/sys/class/net")? {
            let entry = entry?;
            let address = fs::read_to_string(entry.path().join("address"));
            if address.is_ok_and(|address| address.trim() == mac_address) {
                return Ok(entry.file_name().to_string_lossy().into());
            }
        }
        bail!("no interface has the MAC address {mac_address}")
    }

    /// Makes both ends gain or lose carrier, as a cable does. It takes effect asynchronously.
    pub fn set_carrier(self, has_carrier: bool) -> Result<()> {
        let state = if has_carrier { "on" } else { "off" };
        let commands =
            [End::Host, End::Switch].map(|end| format!("set_link {} {state}\n", self.qemu_id(end)));
        fs::write(QEMU_MONITOR, commands.concat()).context("writing to the qemu monitor")
    }

    fn mac_address(self, end: End) -> String {
        format!("02:00:00:{:02x}:{:02x}:{:02x}", end as u8 + 1, self.member, self.index)
    }

    fn qemu_id(self, end: End) -> String {
        format!("{end:?}-{}-{}", self.member, self.index)
    }
}

/// The hosts' NICs use `driver`. The switch's always use virtio_net.
pub fn build_qemu_options(driver: Driver) -> String {
    let mut options = Vec::new();
    for (hub, link) in Link::list_all().enumerate() {
        for (end, driver) in [(End::Host, driver), (End::Switch, Driver::VirtioNet)] {
            let (id, mac, device) =
                (link.qemu_id(end), link.mac_address(end), driver.qemu_device());
            options.push(format!("-netdev hubport,id=hub-{id},hubid={hub}"));
            options.push(format!("-device {device},id={id},netdev=hub-{id},mac={mac},romfile="));
        }
    }
    options.join(" ")
}

/// Re-creates every NIC in the initial namespace, without the MTU, offloads, programs or carrier
/// state of the previous case.
pub fn reset_nics(driver: Driver) -> Result<()> {
    let mut drivers = vec![Driver::VirtioNet, driver];
    drivers.dedup();
    for driver in drivers {
        let module = driver.module_name();
        if fs::exists(format!("/sys/module/{module}"))? {
            run_command(Command::new("rmmod").arg(module))?;
        }
        run_command(Command::new("modprobe").arg(module).args(driver.module_parameter()))?;
    }
    Link::list_all().try_for_each(|link| link.set_carrier(true))
}

fn run_command(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

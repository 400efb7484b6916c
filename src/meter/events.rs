//! Counts of things that happen off the plain path, with their metric names and help.

macro_rules! events {
    ($($variant:ident $name:literal $help:literal,)+) => {
        #[derive(Clone, Copy)]
        pub enum Event { $($variant),+ }

        impl Event {
            pub const ALL: &[(Self, &str, &str)] =
                &[$((Self::$variant, concat!("shuntly_", $name, "_total"), $help)),+];
        }
    };
}

events! {
    Failover "failovers" "Requests passed to the next route or copy after a failure.",
    ReplicaWrite "replica_writes" "Writes that a copy of a replicated key took.",
    ReplicaWriteFailed "replica_write_failures" "Writes that a copy of a replicated key missed.",
    LateWrite "late_writes" "Writes whose reply did not wait for one of the copies.",
    Hedge "hedges" "Reads sent to a second copy because the first was late.",
    HedgeWon "hedge_wins" "Hedges whose hit came first.",
    Fill "fills" "Values copied by warm-up or repair.",
    Refill "refilled_items" "Items that this proxy copied in the background.",
    ShadowDropped "shadow_drops" "Requests not mirrored because too many were in flight.",
    BroadcastDropped "broadcast_drops" "Broadcast writes that a target owes because too many were in flight.",
    Limited "limited_requests" "Requests refused by route.limit.",
    LeaseGranted "lease_grants" "Misses handed to the one client that is to recompute.",
    LeaseWaited "lease_waits" "Reads that waited for another client's recomputation.",
    LeaseExpired "lease_wait_timeouts" "Reads that gave up waiting and missed.",
    NearHit "near_hits" "Reads served from a near copy.",
    NearMiss "near_misses" "Reads that found no near copy.",
    LuaError "lua_errors" "Requests failed by a Lua function.",
    Flush "flushes" "flush_all commands carried out.",
    Refetch "refetches" "Values dropped for lack of room and read again.",
    ConnectionRefused "refused_connections" "Clients refused by the connection limit or an allow list.",
    ConnectionEvicted "evicted_connections" "Stalled clients closed to free buffer memory.",
    AuthenticationFailed "authentication_failures" "Wrong passwords and failed handshakes.",
    Reload "reloads" "Configs loaded after the first.",
    ReloadFailed "reload_failures" "Configs refused at reload.",
    DiscoveryFailed "discovery_failures" "Failed or empty discovery answers.",
}

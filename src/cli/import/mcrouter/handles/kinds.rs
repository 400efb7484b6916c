//! Each type of route handle, and its options.

use super::super::json::{Json, Note, Object, quoted};
use super::super::pools::Hashing;
use super::{Id, Kind, Members, Reader, Wait, routing_prefix};
use crate::protocol::Command;

/// What mcrouter can route and shuntly cannot.
const OWN_OPERATIONS: [&str; 7] =
    ["lease-get", "lease-set", "metaget", "flushall", "flushre", "exec", "stats"];
/// The errors with which a request never reached its server.
const DOWN_ERRORS: [&str; 3] = ["tko", "connect_error", "connect_timeout"];
const LONGEST_TTL: i64 = i32::MAX as i64;
/// Of any text that a route takes.
const LONGEST_TEXT: usize = 250;

/// The types that need no more than a list of children.
fn over_list(kind: &str) -> Option<Kind> {
    Some(match kind {
        "AllSyncRoute" => Kind::All(Wait::All),
        "AllFastestRoute" => Kind::All(Wait::Fastest),
        "AllMajorityRoute" => Kind::All(Wait::Majority),
        "AllInitialRoute" => Kind::All(Wait::Initial),
        "AllAsyncRoute" => Kind::All(Wait::None),
        "FailoverRoute" => Kind::Failover { only_if_down: false },
        "MissFailoverRoute" => Kind::MissFailover,
        "LatestRoute" | "RandomRoute" | "LoadBalancerRoute" => Kind::Any,
        "HashRoute" => Kind::Hash(Hashing::default()),
        _ => return None,
    })
}

fn unknown(kind: &str, json: &Json<'_>) -> String {
    json.error(format!(
        "{} cannot be carried over: it is no name from \"named_handles\", nor a type of route that \
         docs/migrating.md lists in this form",
        quoted(kind)
    ))
}

fn short_text(text: &str, json: &Json<'_>) -> Result<String, String> {
    match text.len() > LONGEST_TEXT {
        true => Err(json.error(format!("is longer than {LONGEST_TEXT} bytes"))),
        false => Ok(text.into()),
    }
}

fn optional_text(object: &mut Object<'_>, key: &'static str) -> Result<Option<String>, String> {
    object.get(key).map(|it| short_text(it.text()?, &it)).transpose()
}

impl<'a> Reader<'a> {
    pub(super) fn short(
        &mut self,
        kind: &str,
        argument: Option<&'a str>,
        json: &Json<'a>,
    ) -> Result<Vec<Id>, String> {
        let id = match (kind, argument) {
            ("Pool", Some(name)) => return Ok(self.pool_named(name, json)?.handles),
            ("PoolRoute", Some(name)) => {
                let members = self.pool_named(name, json)?;
                self.hashed(members, None, json)?
            }
            ("OperationSelectorRoute" | "PrefixPolicyRoute" | "LoggingRoute", Some(inner)) => {
                return self.shorthand(inner, json);
            }
            ("NullRoute" | "DevNullRoute", _) => self.add(Kind::Null, vec![], json)?,
            ("ErrorRoute", text) => {
                self.add(Kind::Error(short_text(text.unwrap_or_default(), json)?), vec![], json)?
            }
            (_, Some(children)) => {
                let kind = over_list(kind).ok_or_else(|| unknown(kind, json))?;
                let children = self.shorthand(children, json)?;
                self.group(kind, children, json)?
            }
            (_, None) => return Err(unknown(kind, json)),
        };
        Ok(vec![id])
    }

    pub(super) fn full(&mut self, kind: &str, mut object: Object<'a>) -> Result<Vec<Id>, String> {
        let (json, mut notes) = (&object.json.clone(), Vec::new());

        let list = match kind {
            "ShadowRoute" => {
                let children = self.children(&mut object)?;
                let each = |(index, child)| {
                    self.shadowed(child, index..index + 1, &mut object, &mut notes)
                };
                children.into_iter().enumerate().map(each).collect::<Result<_, _>>()?
            }
            _ => vec![self.single(kind, &mut object, &mut notes, json)?],
        };
        notes.extend(object.rest());
        self.step(notes.len(), json)?;
        match list.first() {
            Some(&id) => self.note(id, notes),
            None => self.source.other_notes.extend(notes),
        }
        Ok(list)
    }

    fn single(
        &mut self,
        kind: &str,
        object: &mut Object<'a>,
        notes: &mut Vec<Note>,
        json: &Json<'a>,
    ) -> Result<Id, String> {
        object.refuse(&["shard_splits", "bucketize", "distribution_enabled"])?;
        match kind {
            "PoolRoute" => {
                let members = self.pool(&object.need("pool")?)?;
                let count = members.handles.len();
                let id = match object.get("hash") {
                    Some(hash) if hash.value.is_object() => {
                        let mut options = hash.object()?;
                        let id = self.hashed(members, Some(&mut options), json)?;
                        notes.extend(options.rest());
                        id
                    }
                    function => self.spread(members, function, None, json)?,
                };
                self.shadowed(id, 0..count, object, notes)
            }
            "HashRoute" => {
                let is_null_if_empty =
                    object.get("error_on_empty").is_some_and(|it| *it.value == false);
                let members =
                    Members { handles: self.children(object)?, weights: None, is_null_if_empty };
                self.hashed(members, Some(object), json)
            }
            "FailoverRoute" => {
                let children = self.children(object)?;
                self.failover(children, object, notes)
            }
            "FailoverWithExptimeRoute" => {
                let mut children = vec![self.one(&object.need("normal")?)?];
                let seconds =
                    object.get("failover_exptime").map(|it| it.whole(-LONGEST_TTL, LONGEST_TTL));
                let seconds = seconds.transpose()?.unwrap_or(60);
                for stand_in in
                    object.get("failover").map(|it| self.list(&it)).transpose()?.unwrap_or_default()
                {
                    children.push(self.capped(stand_in, seconds, json)?);
                }
                self.failover(children, object, notes)
            }
            "ModifyExptimeRoute" if object.text("action")? == Some("min") => {
                let target = self.one(&object.need("target")?)?;
                self.capped(target, object.need("exptime")?.whole(0, LONGEST_TTL)?, json)
            }
            "ModifyExptimeRoute" => Err(json.error("only \"action\": \"min\" can be carried over")),
            "WarmUpRoute" => {
                let children =
                    vec![self.one(&object.need("cold")?)?, self.one(&object.need("warm")?)?];
                self.add(Kind::WarmUp, children, json)
            }
            "ModifyKeyRoute" => self.modify_key(object),
            "OperationSelectorRoute" | "PrefixPolicyRoute" => self.operations(object, notes),
            "PrefixSelectorRoute" => self.prefixes(object),
            "LoggingRoute" => {
                notes
                    .push(json.note("requests are not logged; `slow` in [log] logs the slow ones"));
                self.one(&object.need("target")?)
            }
            "NullRoute" | "DevNullRoute" => self.add(Kind::Null, vec![], json),
            "ErrorRoute" => self.add(
                Kind::Error(optional_text(object, "response")?.unwrap_or_default()),
                vec![],
                json,
            ),
            _ => {
                let kind = over_list(kind).ok_or_else(|| unknown(kind, json))?;
                let children = self.children(object)?;
                self.group(kind, children, json)
            }
        }
    }

    /// As in mcrouter, a route over one child is that child.
    fn group(&mut self, kind: Kind, children: Vec<Id>, json: &Json<'_>) -> Result<Id, String> {
        match (&children[..], &kind) {
            ([], Kind::Hash(_)) => self.add(Kind::Error("no servers".into()), children, json),
            ([], _) => self.add(Kind::Null, children, json),
            (&[only], _) if kind != Kind::All(Wait::None) => Ok(only),
            _ => self.add(kind, children, json),
        }
    }

    fn capped(&mut self, id: Id, seconds: i64, json: &Json<'_>) -> Result<Id, String> {
        if seconds > 0 { self.add(Kind::Ttl(seconds), vec![id], json) } else { Ok(id) }
    }

    fn hashed(
        &mut self,
        mut members: Members<'a>,
        options: Option<&mut Object<'a>>,
        json: &Json<'a>,
    ) -> Result<Id, String> {
        let Some(options) = options else { return self.spread(members, None, None, json) };
        options.refuse(&["bucketize"])?;
        let function = options.get("hash_func");
        // Weights alone choose no function, unless they are the pool's.
        if function.as_ref().map_or(members.weights.is_some(), |it| *it.value == "WeightedCh3") {
            members.weights = options.get("weights").or(members.weights);
        }
        self.spread(members, function, optional_text(options, "salt")?, json)
    }

    fn spread(
        &mut self,
        members: Members<'a>,
        function: Option<Json<'a>>,
        salt: Option<String>,
        json: &Json<'a>,
    ) -> Result<Id, String> {
        let Members { handles, weights, is_null_if_empty } = members;
        let kind = match (function.as_ref().and_then(|it| it.value.as_str()), handles.len()) {
            (_, 0) if is_null_if_empty => Kind::Null,
            (_, 0 | 1) => Kind::Hash(Hashing::default()),
            (Some("Latest" | "LoadBalancer"), _) => Kind::Any,
            (_, count) => Kind::Hash(Hashing::new(
                function.as_ref(),
                salt.as_deref(),
                weights.as_ref(),
                count,
            )?),
        };
        self.group(kind, handles, json)
    }

    fn failover(
        &mut self,
        mut children: Vec<Id>,
        object: &mut Object<'a>,
        notes: &mut Vec<Note>,
    ) -> Result<Id, String> {
        let Some(errors) = object.get("failover_errors") else {
            return self.group(Kind::Failover { only_if_down: false }, children, &object.json);
        };
        // A list for all commands, or one for each class, where none means every error.
        let lists = match errors.object() {
            Ok(mut classes) => {
                let lists = ["gets", "updates", "deletes"].map(|class| classes.get(class));
                notes.extend(classes.rest());
                lists.to_vec()
            }
            Err(_) => vec![Some(errors.clone())],
        };
        let names =
            |list: Json<'a>| list.items()?.map(|it| it.text()).collect::<Result<Vec<_>, _>>();
        let lists =
            lists.into_iter().map(|it| it.map(names).transpose()).collect::<Result<Vec<_>, _>>()?;
        let all =
            |holds: fn(&[&str]) -> bool| lists.iter().all(|it| it.as_deref().is_some_and(holds));
        let only_if_down = all(|list| list.iter().all(|name| DOWN_ERRORS.contains(name)));
        if all(|list| list.is_empty()) {
            notes.push(
                errors.note("is empty, so nothing fails over, and the later routes are left out"),
            );
            children.truncate(1);
        } else if !all(|list| list == ["tko"]) {
            let when =
                if only_if_down { "from a server that is down" } else { "after any failure" };
            notes.push(errors.note(format!(
                "errors cannot be chosen one by one, so every command fails over {when}"
            )));
        }
        self.group(Kind::Failover { only_if_down }, children, &object.json)
    }

    /// `indexes` are those of the servers or children that the handle stands for.
    fn shadowed(
        &mut self,
        mut id: Id,
        indexes: std::ops::Range<usize>,
        object: &mut Object<'a>,
        notes: &mut Vec<Note>,
    ) -> Result<Id, String> {
        let Some(shadows) = object.get("shadows") else { return Ok(id) };
        for json in shadows.items()? {
            self.step(1, &json)?;
            let mut shadow = json.object()?;
            if shadow.get("keys_to_shadow").is_some_and(|it| it.value.get(0).is_some()) {
                return Err(
                    json.error("\"keys_to_shadow\" cannot be carried over; only a share of keys")
                );
            }
            let servers = shadow.get("index_range").map(|it| it.range(|it| it.whole(0, i64::MAX)));
            let keys = shadow.get("key_fraction_range").map(|it| it.range(Json::fraction));
            let ((first, end), (low, high)) =
                (servers.transpose()?.unwrap_or_default(), keys.transpose()?.unwrap_or_default());
            let requests = shadow.get("requests_fraction").map_or(Ok(1.0), |it| it.fraction())?;
            let covered =
                indexes.end.min(end as usize).saturating_sub(indexes.start.max(first as usize));
            let share = covered as f64 / indexes.len().max(1) as f64 * (high - low) * requests;
            let target = self.one(&shadow.need("target")?)?;
            id = self.add(
                Kind::Shadow(((share * 1e6).round() / 1e4).to_string()),
                vec![id, target],
                &json,
            )?;
            if share == 0.0 {
                notes.push(json.note("mirrors nothing here, as in mcrouter, which needs both index_range and key_fraction_range"));
            } else if share < 1.0 {
                notes.push(json.note("mirrors the same share of the traffic, but other keys"));
            }
            notes.extend(shadow.rest());
            self.step(notes.len(), &json)?;
        }
        Ok(id)
    }

    fn modify_key(&mut self, object: &mut Object<'a>) -> Result<Id, String> {
        object.refuse(&["set_key_suffix", "modify_inplace"])?;
        let prefix = |json: Json<'_>| match json.text()? {
            "" => Ok(String::new()),
            text => short_text(&routing_prefix(text).map_err(|cause| json.error(cause))?, &json),
        };
        let routing_prefix = object.get("set_routing_prefix").map(prefix).transpose()?;
        let ensure = optional_text(object, "ensure_key_prefix")?.unwrap_or_default();
        let replace = optional_text(object, "replace_key_prefix")?;
        let target = self.one(&object.need("target")?)?;
        let keeps_own = self.source.handles[target].keeps_prefix && routing_prefix.is_none();
        if ensure.starts_with('/') || (keeps_own && (!ensure.is_empty() || replace.is_some())) {
            return Err(object.json.error(
                "cannot be carried over: a key's own prefix cannot start with `/`, nor be changed behind a routing prefix that its pool keeps",
            ));
        }
        self.add(Kind::ModifyKey { routing_prefix, ensure, replace }, vec![target], &object.json)
    }

    fn operations(&mut self, object: &mut Object<'a>, notes: &mut Vec<Note>) -> Result<Id, String> {
        let (mut names, mut children) = (Vec::new(), Vec::new());
        for (name, policy) in
            object.get("operation_policies").map(|it| it.entries()).transpose()?.unwrap_or_default()
        {
            if OWN_OPERATIONS.contains(&name) {
                notes.push(
                    policy.note(format!("{name} is left out: shuntly does not route that command")),
                );
            } else if Command::ALL.iter().any(|command| command.name() == name) {
                names.push(name.to_owned());
                children.push(self.one(&policy)?);
            } else {
                return Err(policy.error("is not an operation"));
            }
        }
        children.extend(object.get("default_policy").map(|it| self.one(&it)).transpose()?);
        if children.is_empty() {
            return Err(object.json.error("needs \"default_policy\" or \"operation_policies\""));
        }
        self.add(Kind::Operations(names), children, &object.json)
    }

    fn prefixes(&mut self, object: &mut Object<'a>) -> Result<Id, String> {
        let (mut prefixes, mut children) = (Vec::new(), Vec::new());
        for (prefix, policy) in
            object.get("policies").map(|it| it.entries()).transpose()?.unwrap_or_default()
        {
            if prefix.contains("|#|") {
                return Err(policy
                    .error("never matches in mcrouter, which looks only up to `|#|`; remove it"));
            }
            prefixes.push(short_text(prefix, &policy)?);
            children.push(self.one(&policy)?);
        }
        children.extend(object.get("wildcard").map(|it| self.one(&it)).transpose()?);
        if children.is_empty() {
            return Err(object.json.error("needs \"policies\" or \"wildcard\""));
        }
        self.add(Kind::Prefixes(prefixes), children, &object.json)
    }
}

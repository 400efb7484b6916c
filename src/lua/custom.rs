//! `route.custom`: a Lua function sends what it likes and returns the reply.

use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use mlua::{Error, Function, Result, Table, Value};

use super::exchange::{Call, LuaReply, LuaRequest, MOST_MESSAGES, pass_on};
use super::function::{failed, place};
use super::message;
use super::sandbox::{Budget, describe};
use super::value::LuaRoute;
use crate::protocol::{Command, Key, Reply, Request};
use crate::route::{Answer, Context, Explanation, Invalidation, Node, Route, Traits};

pub struct Custom {
    function: Function,
    place: String,
    budget: Budget,
}

/// Each item of the list is a route, which gets `shared`, or a pair `{ route, req }`.
fn targets(list: &Table, shared: &Value) -> Result<Vec<(Rc<Node>, LuaRequest)>> {
    let target = |item: Result<Value>| {
        let (route, sent) = match item? {
            Value::Table(pair) => (pair.raw_get(1)?, pair.raw_get(2)?),
            route => (route, shared.clone()),
        };
        Ok((
            super::arguments::route(&route, "each item").map_err(Error::runtime)?,
            LuaRequest::of(&sent)?,
        ))
    };
    list.sequence_values().take(MOST_MESSAGES + 1).map(target).collect()
}

/// `route.all(list, req)`: every reply, in the list's order.
pub async fn all((list, shared): (Table, Value)) -> Result<Vec<LuaReply>> {
    let targets = targets(&list, &shared)?;
    let sends = targets
        .iter()
        .map(|(route, request)| request.send(route.clone()))
        .collect::<Result<Vec<_>>>()?;
    targets
        .iter()
        .zip(join_all(sends).await)
        .map(|((_, request), reply)| request.answered(reply))
        .collect()
}

/// `route.first(list, req)`: the first reply that is no failure, and its position. The other
/// requests still run to their end.
pub async fn first((list, shared): (Table, Value)) -> Result<(LuaReply, usize)> {
    let targets = targets(&list, &shared)?;
    let mut running = FuturesUnordered::new();
    for (index, (route, request)) in targets.iter().enumerate() {
        let send = request.send(route.clone())?;
        running.push(tokio::task::spawn_local(async move { (index, send.await) }));
    }
    while let Some(Ok((index, reply))) = running.next().await {
        if !reply.is_failed() || running.is_empty() {
            return Ok((targets[index].1.answered(reply)?, index + 1));
        }
    }
    Err(Error::runtime("route.first needs at least one route"))
}

impl Custom {
    pub fn new(function: Function, budget: Budget) -> Self {
        Self { place: place(&function), function, budget }
    }

    async fn answer(
        &self,
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> Reply {
        self.run(request, how, context)
            .await
            .unwrap_or_else(|cause| failed(&cause, &self.place, context.host()))
    }

    async fn run(
        &self,
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> std::result::Result<Reply, String> {
        let (call, given) = Call::new(request, how, context);
        let running = self.function.call_async::<Value>(given);
        let returned = self.budget.run_async(running).await.map_err(|error| describe(&error))?;
        let mut reply = match LuaRoute::node(&returned) {
            Some(route) => pass_on(&route, request, how, &call.context).await,
            None => LuaReply::held_by(&returned).ok_or_else(|| {
                let (place, kind) = (&self.place, returned.type_name());
                format!("{place}: the function returned {kind}, not a reply or a route")
            })?,
        };
        // Whatever the function sent may have taken effect, so a failure is not safe to retry.
        reply.sent |= call.has_sent.get();
        match message::answers(request, &reply) {
            true => Ok(reply),
            false => Err(format!(
                "{}: the function's reply does not answer a {}",
                self.place,
                request.command.name()
            )),
        }
    }
}

impl Route for Custom {
    fn describe(&self) -> String {
        format!("custom {}", self.place)
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        Vec::new()
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.answer(request, None, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let delete = Request::new(Command::Delete, key.clone());
        Box::pin(async move { self.answer(&delete, Some(how), context).await })
    }

    fn explain(&self, _: &Request, explanation: &mut Explanation) {
        explanation.remark("(the function decides as it runs)");
        explanation.is_open = true;
    }

    fn traits(&self, traits: &mut Traits) {
        (traits.scripted, traits.forks) = (true, true);
    }
}

//! `route.custom`: a Lua function sends what it likes and returns the reply.
//!
//! Requests and replies live in the call, and Lua holds only handles to them. Their memory is
//! therefore freed when the call ends, whatever the script keeps or the collector gets round to.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use mlua::{
    BorrowedBytes, Error, Function, LuaString, MetaMethod, Result, Table, UserData,
    UserDataMethods, UserDataRef, Value,
};

use super::builder::LuaRoute;
use super::sandbox::{Budget, describe};
use super::{failed, message, place};
use crate::logging::printable;
use crate::meter::Outcome;
use crate::protocol::{Reply, Request, Status};
use crate::route::{Answer, Context, Explanation, Node, Route, Traits};

/// Of requests and of replies, in one call.
const MOST_MESSAGES: usize = 1024;

pub struct Custom {
    function: Function,
    place: String,
    budget: Budget,
}

struct Call {
    context: Context,
    requests: RefCell<Vec<Request>>,
    replies: RefCell<Vec<(Outcome, Reply)>>,
    /// Also in `context`, for the functions below.
    sends: Rc<Cell<usize>>,
    has_sent: Cell<bool>,
}

#[derive(Clone)]
pub struct LuaRequest(Weak<Call>, usize);

#[derive(Clone)]
pub struct LuaReply(Weak<Call>, usize);

fn live(call: &Weak<Call>) -> Result<Rc<Call>> {
    call.upgrade().ok_or_else(|| Error::runtime("this belongs to a request that has ended"))
}

fn within_limit(count: usize) -> Result<usize> {
    let too_many =
        || Error::runtime(format!("more than {MOST_MESSAGES} requests or replies in one call"));
    (count < MOST_MESSAGES).then_some(count).ok_or_else(too_many)
}

fn keep<T>(list: &RefCell<Vec<T>>, item: T) -> Result<usize> {
    let index = within_limit(list.borrow().len())?;
    list.borrow_mut().push(item);
    Ok(index)
}

impl LuaRequest {
    fn get(&self) -> Result<Request> {
        Ok(live(&self.0)?.requests.borrow()[self.1].clone())
    }

    fn answered(&self, reply: Reply) -> Result<LuaReply> {
        let outcome = Outcome::of(&self.get()?, &reply);
        Ok(LuaReply(self.0.clone(), keep(&live(&self.0)?.replies, (outcome, reply))?))
    }

    /// The future owns all that it needs, so it can outlive the call.
    fn send(&self, route: Rc<Node>) -> Result<impl Future<Output = Reply> + use<>> {
        let (call, request) = (live(&self.0)?, self.get()?);
        call.sends.set(within_limit(call.sends.get())? + 1);
        call.has_sent.set(true);
        let context = call.context.clone();
        context.journey.is_final.update(|is_final| is_final || !request.is_read());
        Ok(async move { route.call(&request, &context).await })
    }
}

impl UserData for LuaRequest {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::Index, |lua, this, name: BorrowedBytes| {
            message::request_field(lua, &this.get()?, &live(&this.0)?.context.journey.origin, &name)
        });
        methods.add_method("with", |_, this, changes: Table| {
            let derived = message::derive(&this.get()?, &changes)?;
            Ok(Self(this.0.clone(), keep(&live(&this.0)?.requests, derived)?))
        });
        methods.add_method("hit", |_, this, (value, flags): (LuaString, Option<u32>)| {
            this.answered(Reply::hit(message::bytes(&value)?, flags.unwrap_or(0)))
        });
        methods.add_method("ok", |_, this, ()| this.answered(Reply::new(Status::Ok)));
        methods.add_method("miss", |_, this, ()| this.answered(Reply::miss()));
        methods
            .add_method("not_stored", |_, this, ()| this.answered(Reply::new(Status::NotStored)));
        methods.add_method("fail", |_, this, text: BorrowedBytes| {
            this.answered(Reply::refused(&printable(&text[..text.len().min(200)]), false))
        });
    }
}

impl LuaReply {
    fn held_by(value: &Value) -> Option<Reply> {
        Some(value.as_userdata()?.borrow::<Self>().ok()?.get().ok()?.1)
    }

    fn get(&self) -> Result<(Outcome, Reply)> {
        Ok(live(&self.0)?.replies.borrow()[self.1].clone())
    }
}

impl UserData for LuaReply {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::Index, |lua, this, name: BorrowedBytes| {
            let (outcome, reply) = this.get()?;
            message::reply_field(lua, outcome, &reply, &name)
        });
        methods.add_method("with", |_, this, changes: Table| {
            let (outcome, mut reply) = this.get()?;
            if !reply.is_ok() {
                return Err(Error::runtime(
                    "only a reply that is `ok` has a value or flags to change",
                ));
            }
            if let Some(value) = changes.raw_get::<Option<LuaString>>("value")? {
                (reply.value, reply.size) = (Some(message::bytes(&value)?), None);
            }
            reply.flags = changes.raw_get::<Option<u32>>("flags")?.unwrap_or(reply.flags);
            Ok(Self(this.0.clone(), keep(&live(&this.0)?.replies, (outcome, reply))?))
        });
    }
}

fn request(value: &Value) -> Result<LuaRequest> {
    let request = value.as_userdata().and_then(|it| Some(it.borrow::<LuaRequest>().ok()?.clone()));
    request.ok_or_else(|| Error::runtime("sending takes a request of route.custom"))
}

/// `route:send(req)`
pub async fn send((route, sent): (UserDataRef<LuaRoute>, Value)) -> Result<LuaReply> {
    let request = request(&sent)?;
    let reply = request.send(route.0.clone())?.await;
    request.answered(reply)
}

/// Each item of the list is a route, which gets `shared`, or a pair `{ route, req }`.
fn targets(list: &Table, shared: &Value) -> Result<Vec<(Rc<Node>, LuaRequest)>> {
    let target = |item: Result<Value>| {
        let (route, sent) = match item? {
            Value::Table(pair) => (pair.raw_get(1)?, pair.raw_get(2)?),
            route => (route, shared.clone()),
        };
        Ok((super::arguments::route(&route, "each item").map_err(Error::runtime)?, request(&sent)?))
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

    async fn run(
        &self,
        request: &Request,
        context: &Context,
    ) -> std::result::Result<Reply, String> {
        let (requests, replies) = (RefCell::new(vec![request.clone()]), RefCell::default());
        let sends = context.sends.clone().unwrap_or_default();
        let mut context = context.clone();
        context.sends = Some(sends.clone());
        let has_sent = Cell::new(false);
        let call = Rc::new(Call { context, requests, replies, sends, has_sent });
        let running = self.function.call_async::<Value>(LuaRequest(Rc::downgrade(&call), 0));
        let returned = self.budget.run_async(running).await.map_err(|error| describe(&error))?;
        let mut reply = match LuaRoute::node(&returned) {
            Some(route) => route.call(request, &call.context).await,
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
        Box::pin(async { self.run(request, context).await.unwrap_or_else(|cause| failed(&cause)) })
    }

    fn explain(&self, _: &Request, explanation: &mut Explanation) {
        explanation.remark("(the function decides as it runs)");
    }

    fn traits(&self, traits: &mut Traits) {
        (traits.scripted, traits.forks) = (true, true);
    }
}

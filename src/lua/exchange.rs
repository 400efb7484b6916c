//! The requests and replies of a `route.custom` function.
//!
//! They live in the call, and Lua holds only handles to them. Their memory is therefore freed when
//! the call ends, whatever the script keeps or the collector gets round to.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use mlua::{
    BorrowedBytes, Error, LuaString, MetaMethod, Result, Table, UserData, UserDataMethods, Value,
};

use super::message;
use crate::logging::printable;
use crate::meter::Outcome;
use crate::protocol::{Command, Reply, Request, Status};
use crate::route::{Context, Invalidation, Node};

/// Of requests and of replies, in one call.
pub const MOST_MESSAGES: usize = 1024;

/// One run of a function.
pub struct Call {
    pub context: Context,
    /// Set if the function is being asked, with a `delete`, where the key lies.
    invalidation: Option<Invalidation>,
    requests: RefCell<Vec<Request>>,
    replies: RefCell<Vec<(Outcome, Reply)>>,
    /// Also in `context`, for the functions below.
    sends: Rc<Cell<usize>>,
    pub has_sent: Cell<bool>,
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

/// Sends what a function asks for. During an invalidation its deletes are a part of that, and a
/// route that was passed over is sent nothing.
pub async fn pass_on(
    route: &Node,
    request: &Request,
    invalidation: Option<&Invalidation>,
    context: &Context,
) -> Reply {
    match invalidation.filter(|how| how.passed_over || request.command == Command::Delete) {
        Some(how) => route.invalidate(&request.key, how, context).await,
        None => route.call(request, context).await,
    }
}

impl Call {
    /// A call, and the request that the function is given.
    pub fn new(
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> (Rc<Self>, LuaRequest) {
        let (requests, replies) = (RefCell::new(vec![request.clone()]), RefCell::default());
        let sends = context.sends.clone().unwrap_or_default();
        let mut context = context.clone();
        context.sends = Some(sends.clone());
        let (invalidation, has_sent) = (how.cloned(), Cell::new(false));
        let call = Rc::new(Self { context, invalidation, requests, replies, sends, has_sent });
        let first = LuaRequest(Rc::downgrade(&call), 0);
        (call, first)
    }
}

impl LuaRequest {
    pub fn of(value: &Value) -> Result<Self> {
        let request = value.as_userdata().and_then(|it| Some(it.borrow::<Self>().ok()?.clone()));
        request.ok_or_else(|| Error::runtime("sending takes a request of route.custom"))
    }

    fn get(&self) -> Result<Request> {
        Ok(live(&self.0)?.requests.borrow()[self.1].clone())
    }

    pub fn answered(&self, reply: Reply) -> Result<LuaReply> {
        let outcome = Outcome::of(&self.get()?, &reply);
        Ok(LuaReply(self.0.clone(), keep(&live(&self.0)?.replies, (outcome, reply))?))
    }

    /// The future owns all that it needs, so it can outlive the call.
    pub fn send(&self, route: Rc<Node>) -> Result<impl Future<Output = Reply> + use<>> {
        let (call, request) = (live(&self.0)?, self.get()?);
        call.sends.set(within_limit(call.sends.get())? + 1);
        call.has_sent.set(true);
        let (context, invalidation) = (call.context.clone(), call.invalidation.clone());
        context.journey.is_final.update(|is_final| is_final || !request.is_read());
        Ok(async move { pass_on(&route, &request, invalidation.as_ref(), &context).await })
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
    pub fn held_by(value: &Value) -> Option<Reply> {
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

//! The requests and replies of a `route.custom` function.
//!
//! They live in the call, and Lua holds only handles to them: light userdata, which make no garbage.
//! Their memory is therefore freed when the call ends, whatever the script keeps.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;

use foldhash::HashMap;
use mlua::{BorrowedBytes, Error, Function, LightUserData, Lua, LuaString, Result, Table, Value};

use super::message;
use crate::buffer::{self, Charge, TINY};
use crate::logging::printable;
use crate::meter::Outcome;
use crate::protocol::{Cause, Command, Reply, Request, Status};
use crate::route::{Context, Invalidation, Node};

/// Of requests and of replies, in one call.
pub const MOST_MESSAGES: usize = 1024;
/// A handle is its call's number, and then a place: among the requests, or past them, the replies.
const PLACES: usize = 2 * MOST_MESSAGES;

/// One run of a function.
pub struct Call {
    number: usize,
    pub context: Context,
    /// Set if the function is being asked, with a `delete`, where the key lies.
    invalidation: Option<Invalidation>,
    /// The request that the function is given, and those that it derives.
    given: Request,
    derived: RefCell<Vec<Request>>,
    replies: RefCell<Vec<(Outcome, Reply)>>,
    /// Also in `context`, for the functions below.
    sends: Rc<Cell<usize>>,
    pub has_sent: Cell<bool>,
    /// For the largest of its lists and of the values that Lua has a copy of.
    charge: RefCell<Charge>,
}

/// The calls that are under way in one Lua state. No number is used twice.
#[derive(Default)]
pub struct Calls {
    running: RefCell<HashMap<usize, Rc<Call>>>,
    last_number: Cell<usize>,
}

/// A call, whose handles stop working when this is dropped.
pub struct Running<'a>(&'a Calls, Rc<Call>);

/// A request that a script holds.
pub struct Held {
    call: Rc<Call>,
    request: Request,
}

fn within_limit(count: usize) -> Result<usize> {
    let too_many =
        || Error::runtime(format!("more than {MOST_MESSAGES} requests or replies in one call"));
    (count < MOST_MESSAGES).then_some(count).ok_or_else(too_many)
}

/// Sends what a function asks for. During an invalidation its deletes are a part of that, and a
/// route that was passed over is sent nothing.
pub async fn pass_on(route: &Node, request: &Request, call: &Call) -> Reply {
    match call
        .invalidation
        .as_ref()
        .filter(|it| it.passed_over || request.command == Command::Delete)
    {
        Some(how) => Box::pin(route.invalidate(&request.key, how, &call.context)).await,
        None => route.call(request, &call.context).await,
    }
}

impl Call {
    fn handle(&self, place: usize) -> LightUserData {
        LightUserData(std::ptr::without_provenance_mut(self.number * PLACES + place))
    }

    pub fn given(&self) -> LightUserData {
        self.handle(0)
    }

    fn note_held(&self, bytes: usize) {
        if bytes > TINY {
            self.charge.borrow_mut().raise_to(bytes);
        }
    }

    fn keep_request(&self, request: Request) -> Result<LightUserData> {
        let mut derived = self.derived.borrow_mut();
        let place = within_limit(derived.len() + 1)?;
        derived.push(request);
        self.note_held(derived.capacity() * size_of::<Request>());
        Ok(self.handle(place))
    }

    fn keep_reply(&self, outcome: Outcome, reply: Reply) -> Result<LightUserData> {
        let mut replies = self.replies.borrow_mut();
        let place = MOST_MESSAGES + within_limit(replies.len())?;
        replies.push((outcome, reply));
        self.note_held(replies.capacity() * size_of::<Reply>());
        Ok(self.handle(place))
    }
}

impl Deref for Running<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.1
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.borrow_mut().remove(&self.number);
    }
}

impl Calls {
    pub fn start(
        &self,
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> Running<'_> {
        let number = self.last_number.get() + 1;
        self.last_number.set(number);
        let (sends, mut context) = (context.sends.clone().unwrap_or_default(), context.clone());
        context.sends = Some(sends.clone());
        let (given, invalidation) = (request.clone(), how.cloned());
        let (derived, replies, has_sent, charge) = Default::default();
        let call = Call {
            number,
            context,
            invalidation,
            given,
            derived,
            replies,
            sends,
            has_sent,
            charge,
        };
        let call = Rc::new(call);
        self.running.borrow_mut().insert(number, call.clone());
        Running(self, call)
    }

    fn find(&self, handle: LightUserData) -> Result<(Rc<Call>, usize)> {
        let (number, place) = (handle.0.addr() / PLACES, handle.0.addr() % PLACES);
        let call = self.running.borrow().get(&number).cloned();
        Ok((call.ok_or_else(|| Error::runtime("this belongs to a request that has ended"))?, place))
    }

    pub fn request(&self, value: &Value) -> Result<Held> {
        let handle = value.as_light_userdata().filter(|it| !is_reply(*it));
        let handle = handle.ok_or_else(|| Error::runtime("expected a request of route.custom"))?;
        let (call, place) = self.find(handle)?;
        let derived = place.checked_sub(1).map(|index| call.derived.borrow()[index].clone());
        Ok(Held { request: derived.unwrap_or_else(|| call.given.clone()), call })
    }

    pub fn reply(&self, value: &Value) -> Result<(Rc<Call>, Outcome, Reply)> {
        let handle = value.as_light_userdata().filter(|it| is_reply(*it));
        let (call, place) = self.find(handle.ok_or_else(|| Error::runtime("expected a reply"))?)?;
        let (outcome, reply) = call.replies.borrow()[place - MOST_MESSAGES].clone();
        Ok((call, outcome, reply))
    }

    /// Gives handles their fields and methods.
    pub fn install(self: &Rc<Self>, lua: &Lua) -> Result<()> {
        let (calls, of_requests, with) = (self.clone(), self.methods(lua)?, self.reply_with(lua)?);
        let index = lua.create_function(move |lua, (this, name): (Value, BorrowedBytes)| {
            if this.as_light_userdata().is_some_and(is_reply) {
                let (call, outcome, reply) = calls.reply(&this)?;
                call.note_held(if *name == *b"value" { reply.len() } else { 0 });
                return match &*name {
                    b"with" => lua.pack(&with),
                    name => message::reply_field(lua, outcome, &reply, name),
                };
            }
            let Held { call, request } = calls.request(&this)?;
            call.note_held(if *name == *b"value" { request.value.len() } else { 0 });
            match of_requests.iter().find(|it| it.0.as_bytes() == &*name) {
                Some((_, method)) => lua.pack(method),
                None => message::request_field(lua, &request, &call.context.journey.origin, &name),
            }
        })?;
        let metatable = lua.create_table_from([("__index", index)])?;
        metatable.raw_set("__metatable", false)?;
        lua.set_type_metatable::<LightUserData>(Some(metatable));
        Ok(())
    }

    fn methods(self: &Rc<Self>, lua: &Lua) -> Result<[(&'static str, Function); 6]> {
        let plain = |status| self.method(lua, move |this, ()| this.answered(Reply::new(status)));
        let with = |this: Held, changes: Table| {
            this.call.keep_request(message::derive(&this.request, &changes)?)
        };
        let hit = |this: Held, (value, flags): (LuaString, Option<u32>)| {
            this.answered(Reply::hit(message::bytes(&value)?, flags.unwrap_or(0)))
        };
        let fail = |this: Held, text: BorrowedBytes| {
            this.answered(Reply::refused(&printable(&text[..text.len().min(200)]), false))
        };
        Ok([
            ("with", self.method(lua, with)?),
            ("hit", self.method(lua, hit)?),
            ("ok", plain(Status::Ok)?),
            ("miss", plain(Status::Miss)?),
            ("not_stored", plain(Status::NotStored)?),
            ("fail", self.method(lua, fail)?),
        ])
    }

    fn method<A: mlua::FromLuaMulti>(
        self: &Rc<Self>,
        lua: &Lua,
        method: impl Fn(Held, A) -> Result<LightUserData> + 'static,
    ) -> Result<Function> {
        let calls = self.clone();
        lua.create_function(move |_, (this, rest): (Value, A)| method(calls.request(&this)?, rest))
    }

    fn reply_with(self: &Rc<Self>, lua: &Lua) -> Result<Function> {
        let calls = self.clone();
        lua.create_function(move |_, (this, changes): (Value, Table)| {
            let (call, outcome, mut reply) = calls.reply(&this)?;
            if !reply.is_ok() {
                return Err(Error::runtime(
                    "only a reply that is `ok` has a value or flags to change",
                ));
            }
            if let Some(value) = changes.raw_get::<Option<LuaString>>("value")? {
                (reply.value, reply.size) = (Some(message::bytes(&value)?), None);
            }
            reply.flags = changes.raw_get::<Option<u32>>("flags")?.unwrap_or(reply.flags);
            call.keep_reply(outcome, reply)
        })
    }
}

fn is_reply(handle: LightUserData) -> bool {
    handle.0.addr() % PLACES >= MOST_MESSAGES
}

impl Held {
    pub fn answered(&self, reply: Reply) -> Result<LightUserData> {
        self.call.keep_reply(Outcome::of(&self.request, &reply), reply)
    }

    /// Call before each [`Self::send`].
    pub fn count_send(&self) -> Result<()> {
        let Self { call, request } = self;
        if !buffer::may_overdraw(0) {
            call.context.journey.note_lack(0);
            return Err(Error::runtime(Cause::Memory.message()));
        }
        call.sends.set(within_limit(call.sends.get())? + 1);
        call.has_sent.set(true);
        call.context.journey.is_final.update(|is_final| is_final || !request.is_read());
        Ok(())
    }

    pub fn send<'a>(&'a self, route: &'a Node) -> impl Future<Output = Reply> {
        pass_on(route, &self.request, &self.call)
    }
}

//! `route.custom`: a Lua function sends what it likes and returns the reply.

use std::pin::pin;
use std::rc::Rc;

use mlua::Function;

use super::exchange::pass_on;
use super::function::{failed, place};
use super::message;
use super::runner::Runner;
use super::sandbox::{Budget, describe};
use super::value::LuaRoute;
use crate::protocol::{Command, Key, Reply, Request};
use crate::route::{Answer, Context, Explanation, Invalidation, Node, Route, Traits};

pub struct Custom {
    function: Function,
    place: String,
    budget: Budget,
    runner: Rc<Runner>,
}

impl Custom {
    pub fn new(function: Function, budget: Budget, runner: Rc<Runner>) -> Self {
        Self { place: place(&function), function, budget, runner }
    }

    async fn answer(
        &self,
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> Reply {
        let reply = match self.run(request, how, context).await {
            Ok(reply) => return reply,
            Err(cause) => failed(&cause, &self.place, context.host()),
        };
        self.budget.clean_up().await;
        reply
    }

    async fn run(
        &self,
        request: &Request,
        how: Option<&Invalidation>,
        context: &Context,
    ) -> Result<Reply, String> {
        let call = self.runner.calls.start(request, how, context);
        let running = pin!(self.runner.run(&self.function, &call));
        let returned = self.budget.run_async(running).await.map_err(|error| describe(&error))?;
        let mut reply = match LuaRoute::node(&returned) {
            Some(route) => pass_on(&route, request, &call).await,
            None => self.runner.calls.reply(&returned).map(|(.., it)| it).map_err(|_| {
                let is_handle = returned.is_light_userdata();
                let kind = if is_handle { "userdata" } else { returned.type_name() };
                format!("{}: the function returned {kind}, not a reply or a route", self.place)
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

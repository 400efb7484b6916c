//! `route.command` and `route.listener`: a child by something other than the key.
//!
//! An invalidation goes down every branch, since a later read may take any of them.

use std::rc::Rc;

use super::{
    Answer, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Traits, Walk, fan_out,
};
use crate::protocol::{Cause, Command, Key, Reply, Request};

enum By {
    /// The index of each command's branch.
    Command([usize; Command::ALL.len()]),
    Listener,
    /// The listener's own `pool` setting.
    Pool,
}

pub struct Switch {
    by: By,
    /// The last is the one taken otherwise.
    branches: Vec<(String, Rc<Node>)>,
}

impl Switch {
    /// A branch named after a command wins over one named after its class.
    pub fn by_command(branches: Vec<(String, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        let find = |name: &str| branches.iter().position(|(label, _)| label == name);
        let index = |it: Command| find(it.name()).or(find(it.class())).unwrap_or(branches.len());
        Self::new(By::Command(Command::ALL.map(index)), branches, otherwise)
    }

    pub fn by_listener(branches: Vec<(String, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        Self::new(By::Listener, branches, otherwise)
    }

    pub fn by_pool(branches: Vec<(String, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        Self::new(By::Pool, branches, otherwise)
    }

    fn new(by: By, mut branches: Vec<(String, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        branches.push(("otherwise".into(), otherwise));
        Self { by, branches }
    }

    #[inline]
    fn pick(&self, request: &Request, origin: &Origin) -> &(String, Rc<Node>) {
        let otherwise = self.branches.len() - 1;
        let find =
            |name: &str| self.branches[..otherwise].iter().position(|(label, _)| label == name);
        let index = match &self.by {
            By::Command(indexes) => Some(indexes[request.command as usize]),
            By::Listener => find(&origin.listener),
            By::Pool => origin.pool.as_deref().and_then(find),
        };
        &self.branches[index.unwrap_or(otherwise)]
    }
}

impl Route for Switch {
    fn describe(&self) -> String {
        if matches!(self.by, By::Command(_)) { "command" } else { "listener" }.into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        self.branches.iter().map(|(label, child)| (label.clone(), child)).collect()
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.pick(request, walk.origin).1.plan(request, walk)
    }

    fn choice(&self, request: &Request, origin: &Origin) -> Option<&Rc<Node>> {
        Some(&self.pick(request, origin).1)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        Box::pin(self.pick(request, &context.journey.origin).1.call(request, context))
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let (_, own) =
            self.pick(&Request::new(Command::Delete, key.clone()), &context.journey.origin);
        Box::pin(fan_out(self.branches.iter().map(|(_, child)| child), move |child| async move {
            match child.invalidate(key, how, context).await {
                // Such as the `no route` of a missing `otherwise`, which a delete would never meet.
                reply if reply.failed_by(Cause::Route) && !std::ptr::eq(child, &**own) => {
                    Reply::miss()
                }
                reply => reply,
            }
        }))
    }

    fn explain(&self, request: &Request, explanation: &mut Explanation) {
        let (label, child) = self.pick(request, &explanation.origin);
        explanation.remark(label);
        child.explain(request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.forks = true;
    }
}

//! `route.command` and `route.listener`: a child by something other than the key.
//!
//! An invalidation goes down every branch, since a later read may take any of them.

use std::rc::Rc;

use super::{
    Answer, Branch, Context, Explanation, Invalidation, Node, Origin, Plan, Route, Traits, Walk,
    fan_out,
};
use crate::protocol::{Cause, Command, Key, Reply, Request};

enum By {
    /// The index of each command's branch.
    Command([usize; Command::ALL.len()]),
    Listener,
    /// The listener's own `pool` setting. This has each branch's pool.
    Pool(Vec<String>),
}

pub struct Switch {
    by: By,
    /// The last is the one taken otherwise.
    branches: Vec<(String, Branch)>,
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

    /// Each pool's name comes with its branch, which is labelled with the listeners tied to it.
    pub fn by_pool(tied: Vec<(String, (String, Rc<Node>))>, otherwise: Rc<Node>) -> Self {
        let (pools, branches) = tied.into_iter().unzip();
        Self::new(By::Pool(pools), branches, otherwise)
    }

    fn new(by: By, mut branches: Vec<(String, Rc<Node>)>, otherwise: Rc<Node>) -> Self {
        branches.push(("otherwise".into(), otherwise));
        let branches = branches.into_iter().map(|(label, child)| (label, Branch::to(child)));
        Self { by, branches: branches.collect() }
    }

    #[inline]
    fn pick(&self, request: &Request, origin: &Origin) -> &(String, Branch) {
        let otherwise = self.branches.len() - 1;
        let find =
            |name: &str| self.branches[..otherwise].iter().position(|(label, _)| label == name);
        let index = match &self.by {
            By::Command(indexes) => Some(indexes[request.command as usize]),
            By::Listener => find(&origin.listener),
            By::Pool(pools) => pools.iter().position(|it| origin.pool.as_deref() == Some(it)),
        };
        &self.branches[index.unwrap_or(otherwise)]
    }
}

impl Route for Switch {
    fn describe(&self) -> String {
        if matches!(self.by, By::Command(_)) { "command" } else { "listener" }.into()
    }

    fn branches(&self) -> Vec<(String, &Rc<Node>)> {
        self.branches.iter().map(|(label, it)| (label.clone(), &it.child)).collect()
    }

    fn counted_branches(&mut self) -> Vec<&mut Branch> {
        self.branches.iter_mut().map(|(_, branch)| branch).collect()
    }

    fn plan(&self, _: &Rc<Node>, request: &Request, walk: &mut Walk<'_>) -> Plan {
        self.pick(request, walk.origin).1.plan(request, walk)
    }

    fn choice(&self, request: &Request, origin: &Origin) -> Option<&Rc<Node>> {
        Some(&self.pick(request, origin).1.child)
    }

    fn call<'a>(&'a self, request: &'a Request, context: &'a Context) -> Answer<'a> {
        self.pick(request, &context.journey.origin).1.call(request, context)
    }

    fn invalidate<'a>(
        &'a self,
        key: &'a Key,
        how: &'a Invalidation,
        context: &'a Context,
    ) -> Answer<'a> {
        let (_, Branch { child: own, .. }) =
            self.pick(&Request::new(Command::Delete, key.clone()), &context.journey.origin);
        Box::pin(fan_out(self.branches.iter().map(|(_, it)| &it.child), move |child| async move {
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
        let (label, Branch { child, .. }) = self.pick(request, &explanation.origin);
        explanation.remark(label);
        child.explain(request, explanation);
    }

    fn traits(&self, traits: &mut Traits) {
        traits.forks = true;
    }
}

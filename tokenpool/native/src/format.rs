//! Tells whether a template takes a message's content as a list of parts.
//!
//! vLLM decides this from the template's syntax tree. Its verdict changes the prompt, so the
//! same loops must count here, and no others.

use minijinja::machinery::ast::{self, CallArg, Expr, Stmt};

/// The nodes that matter, in source order.
#[derive(Default)]
struct Outline<'t, 's> {
    /// Each loop, with the innermost macro around it.
    loops: Vec<(&'t ast::ForLoop<'s>, Option<&'t ast::Macro<'s>>)>,
    sets: Vec<&'t ast::Set<'s>>,
    calls: Vec<&'t ast::Call<'s>>,
}

pub fn loops_over_content(tree: &Stmt) -> bool {
    let mut outline = Outline::default();
    outline.statement(tree, None);

    let lists = outline.aliases_of_messages();
    let mut messages = Vec::new();
    for (each, _) in &outline.loops {
        if path(subject(&each.iter)).is_some_and(|name| lists.contains(&name)) {
            match &each.target {
                Expr::Var(var) => messages.push(var.id),
                _ => return false,
            }
        }
    }

    let found = outline
        .loops
        .iter()
        .find(|(each, within)| match (&each.iter, within) {
            (Expr::Var(var), None) => var.id == "content",
            (Expr::Var(var), Some(within)) => outline.receives_content(within, var.id, &messages),
            (iter, _) => is_content(iter, &messages),
        });
    found.is_some_and(|(each, _)| matches!(each.target, Expr::Var(_)))
}

/// Looks through filters, tests and slices.
fn subject<'t, 's>(expr: &'t Expr<'s>) -> &'t Expr<'s> {
    match expr {
        Expr::Filter(filter) => filter.expr.as_ref().map_or(expr, subject),
        Expr::Test(test) => subject(&test.expr),
        Expr::Slice(slice) => subject(&slice.expr),
        _ => expr,
    }
}

/// Spells a variable or a chain of attributes, such as `ns.messages`.
fn path(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Var(var) => Some(var.id.to_owned()),
        Expr::GetAttr(attr) => Some(format!("{}.{}", path(&attr.expr)?, attr.name)),
        _ => None,
    }
}

fn is_named(expr: &Expr, names: &[&str]) -> bool {
    matches!(expr, Expr::Var(var) if names.contains(&var.id))
}

fn is_content(expr: &Expr, messages: &[&str]) -> bool {
    match subject(expr) {
        Expr::GetAttr(attr) => attr.name == "content" && is_named(&attr.expr, messages),
        Expr::GetItem(item) => {
            matches!(&item.subscript_expr, Expr::Const(key) if key.value.as_str() == Some("content"))
                && is_named(&item.expr, messages)
        }
        _ => false,
    }
}

impl<'t, 's> Outline<'t, 's> {
    fn aliases_of_messages(&self) -> Vec<String> {
        let mut copies = Vec::new();
        for set in &self.sets {
            let Some(target) = path(&set.target) else {
                continue;
            };
            match &set.expr {
                Expr::Call(call) if is_named(&call.expr, &["namespace"]) => {
                    for arg in &call.args {
                        if let CallArg::Kwarg(key, value) = arg {
                            copies.push((format!("{target}.{key}"), path(subject(value))));
                        }
                    }
                }
                value => copies.push((target, path(subject(value)))),
            }
        }
        let mut names = vec!["messages".to_owned()];
        while let Some(next) = copies
            .iter()
            .position(|(_, from)| from.as_ref().is_some_and(|from| names.contains(from)))
        {
            names.push(copies.swap_remove(next).0);
        }
        names
    }

    /// Does any call of the macro pass a message's content as `parameter`?
    fn receives_content(&self, callee: &ast::Macro, parameter: &str, messages: &[&str]) -> bool {
        let Some(place) = callee
            .args
            .iter()
            .position(|arg| is_named(arg, &[parameter]))
        else {
            return false;
        };
        let calls = self
            .calls
            .iter()
            .filter(|call| is_named(&call.expr, &[callee.name]));
        calls
            .flat_map(|call| call.args.iter().enumerate())
            .any(|(position, arg)| match arg {
                CallArg::Pos(value) => position == place && is_content(value, messages),
                CallArg::Kwarg(key, value) => *key == parameter && is_content(value, messages),
                _ => false,
            })
    }

    fn block(&mut self, body: &'t [Stmt<'s>], within: Option<&'t ast::Macro<'s>>) {
        body.iter().for_each(|each| self.statement(each, within));
    }

    fn statement(&mut self, statement: &'t Stmt<'s>, within: Option<&'t ast::Macro<'s>>) {
        match statement {
            Stmt::Template(node) => self.block(&node.children, within),
            Stmt::EmitExpr(node) => self.expression(&node.expr),
            Stmt::ForLoop(node) => {
                self.loops.push((node, within));
                self.expression(&node.iter);
                self.expressions(&node.filter_expr);
                self.block(&node.body, within);
                self.block(&node.else_body, within);
            }
            Stmt::IfCond(node) => {
                self.expression(&node.expr);
                self.block(&node.true_body, within);
                self.block(&node.false_body, within);
            }
            Stmt::WithBlock(node) => {
                self.expressions(node.assignments.iter().map(|(_, value)| value));
                self.block(&node.body, within);
            }
            Stmt::Set(node) => {
                self.sets.push(node);
                self.expression(&node.expr);
            }
            Stmt::SetBlock(node) => self.block(&node.body, within),
            Stmt::FilterBlock(node) => self.block(&node.body, within),
            Stmt::Macro(node) => self.block(&node.body, Some(node)),
            Stmt::CallBlock(node) => {
                self.calls.push(&node.call);
                self.block(&node.macro_decl.body, within);
            }
            _ => {}
        }
    }

    fn expressions(&mut self, all: impl IntoIterator<Item = &'t Expr<'s>>) {
        all.into_iter().for_each(|each| self.expression(each));
    }

    fn arguments(&mut self, args: &'t [CallArg<'s>]) {
        use CallArg::{Kwarg, KwargSplat, Pos, PosSplat};
        self.expressions(
            args.iter()
                .map(|(Pos(e) | Kwarg(_, e) | PosSplat(e) | KwargSplat(e))| e),
        );
    }

    fn expression(&mut self, expr: &'t Expr<'s>) {
        match expr {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(node) => self.expression(&node.expr),
            Expr::UnaryOp(node) => self.expression(&node.expr),
            Expr::BinOp(node) => self.expressions([&node.left, &node.right]),
            Expr::Compare(node) => {
                self.expression(&node.expr);
                self.expressions(node.ops.iter().map(|op| &op.expr));
            }
            Expr::IfExpr(node) => {
                self.expressions([&node.test_expr, &node.true_expr]);
                self.expressions(&node.false_expr);
            }
            Expr::Filter(node) => {
                self.expressions(&node.expr);
                self.arguments(&node.args);
            }
            Expr::Test(node) => self.expression(&node.expr),
            Expr::GetAttr(node) => self.expression(&node.expr),
            Expr::GetItem(node) => self.expressions([&node.expr, &node.subscript_expr]),
            Expr::Call(node) => {
                self.calls.push(node);
                self.expression(&node.expr);
                self.arguments(&node.args);
            }
            Expr::List(node) => self.expressions(&node.items),
            Expr::Tuple(node) => self.expressions(&node.items),
            Expr::Map(node) => self.expressions(&node.values),
        }
    }
}
